#include "journal.h"

#include <atomic>
#include <unordered_map>

using namespace shim;

namespace {

struct Failed {
  WeakArray array;
  std::exception_ptr failure;
};

// Never freed, because that would call into a GPU's driver at exit. Slices are in the order in
// which they were submitted.
auto& journal = *new std::vector<std::shared_ptr<Slice>>;
auto& failed = *new std::unordered_map<uintptr_t, Failed>;
std::atomic<bool> has_reports = false;

// Waits for an event or polls it, through an array that no other thread has. Only Metal's fail.
bool is_signalled(Slice& slice, const mx::Event& event, bool wait) {
  try {
    auto probe = placeholder({}, mx::bool_);
    probe.attach_event(event);
    probe.set_status(mx::array::evaluated);
    if (wait) {
      probe.wait();
    }
    if (!probe.is_available()) {
      return false;
    }
#ifdef MLX_STATIC
    // MLX gives a stream's error to one waiter only.
    if (event.load_error()) {
      throw std::runtime_error("the GPU failed while it computed this");
    }
#endif
  } catch (const std::exception&) {
    slice.report(0, std::current_exception());
  }
  return true;
}

std::exception_ptr in_plain_words(std::exception_ptr failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    std::string_view text = error.what();
    bool is_singular = text.starts_with("[Inverse") && text.find("error code") != text.npos;
    auto singular = std::runtime_error("cannot invert or solve: the matrix is singular");
    return is_singular ? std::make_exception_ptr(singular) : failure;
  }
}

} // namespace

Slice::Slice(const Arrays& nodes, const Arrays& results, Load load) : load(load) {
  outputs_.reserve(nodes.size());
  ends_.reserve(nodes.size());
  for (auto& node : nodes) {
    outputs_.emplace_back(node);
    for (auto& sibling : node.siblings()) {
      outputs_.emplace_back(sibling);
    }
    for (auto& input : node.inputs()) {
      inputs_.push_back(input.id());
    }
    ends_.emplace_back(outputs_.size(), inputs_.size());
  }
  for (auto& result : results) {
    results_.push_back(result.id());
  }
}

void Slice::report(uintptr_t node, std::exception_ptr failure) {
  std::lock_guard lock(mutex_);
  reports_.emplace(node, in_plain_words(failure));
  has_reports = true;
}

// Adds to `fresh` the nodes that were reported, and those that use a node in it.
void Slice::spread(Failures& fresh) {
  std::exception_ptr whole;
  std::lock_guard lock(mutex_);
  for (auto& [node, cause] : std::exchange(reports_, {})) {
    auto is_it = [node = node](const WeakArray& output) { return output.id() == node; };
    (std::any_of(outputs_.begin(), outputs_.end(), is_it) ? fresh[node] : whole) = cause;
  }
  auto look_up = [&](uintptr_t id, std::exception_ptr& cause) {
    if (auto found = fresh.find(id); found != fresh.end() && !cause) {
      cause = found->second;
    }
  };
  size_t output = 0, input = 0;
  for (auto [outputs_end, inputs_end] : ends_) {
    auto cause = whole;
    for (; input < inputs_end; input++) {
      look_up(inputs_[input], cause);
    }
    for (size_t own = output; own < outputs_end; own++) {
      look_up(outputs_[own].id(), cause);
    }
    for (; output < outputs_end; output++) {
      auto& weak = outputs_[output];
      if (!cause) {
        continue;
      }
      fresh[weak.id()] = cause;
      // A slice can stop before all of its nodes are scheduled.
      if (auto array = weak.lock(); array && !is_unscheduled(*array)) {
        failed.emplace(weak.id(), Failed{weak, cause});
      }
    }
  }
  failure = failure ? failure : whole;
  for (auto result : results_) {
    look_up(result, failure);
  }
}

void Wait::block() const {
  is_signalled(*slice, event, true);
}

void shim::record(std::shared_ptr<Slice> slice) {
  journal.push_back(std::move(slice));
}

void shim::settle() {
  // A stream signals its events in order.
  mx::SmallVector<int> busy;
  for (auto& slice : journal) {
    std::erase_if(slice->events, [&](const mx::Event& event) {
      int stream = event.stream().index;
      if (std::find(busy.begin(), busy.end(), stream) != busy.end()) {
        return false;
      } else if (is_signalled(*slice, event, false)) {
        return true;
      }
      busy.push_back(stream);
      return false;
    });
  }
  // A task reports before its slice's event is signalled, so nothing that has ended is missed.
  if (has_reports.exchange(false)) {
    std::erase_if(failed, [](auto& entry) { return entry.second.array.is_expired(); });
    Slice::Failures fresh;
    for (auto& slice : journal) {
      slice->spread(fresh);
    }
  }
  std::erase_if(journal, [](auto& slice) { return slice->events.empty(); });
}

std::optional<Wait> shim::poll(const std::shared_ptr<Slice>& slice) {
  auto& events = slice->events;
  std::erase_if(events, [&](auto& event) { return is_signalled(*slice, event, false); });
  return events.empty() ? std::nullopt : std::optional(Wait{slice, events.front()});
}

std::optional<Wait> shim::unfinished(const std::shared_ptr<Slice>& slice) {
  auto wait = poll(slice);
  settle();
  if (!wait && slice->failure) {
    std::rethrow_exception(slice->failure);
  }
  return wait;
}

void shim::check_not_failed(const mx::array& array) {
  if (auto found = failed.find(array.id()); found != failed.end()) {
    std::rethrow_exception(found->second.failure);
  }
}

Backlog shim::backlog_of(mx::Stream stream) {
  Backlog backlog;
  for (auto& slice : journal) {
    for (auto& event : slice->events) {
      if (event.stream() == stream && slice->load.nodes > 0) {
        if (backlog.slices++ == 0) {
          backlog.oldest = {slice, event};
        }
        backlog.load += slice->load;
        break;
      }
    }
  }
  return backlog;
}
