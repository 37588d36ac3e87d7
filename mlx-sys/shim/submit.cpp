// The one call to MLX's evaluator.
#include "mlx/backend/cuda/cuda.h"
#include "mlx/scheduler.h"
#include "mlx/transforms.h"
#include "mlx/version.h"
#include "slices.h"
#include "tracers.h"

using namespace shim;

namespace {

using mx::scheduler::Scheduler;

void change_task_count(int change);

void add_to(auto count, int change, auto... mutex) {
  auto& scheduler = mx::scheduler::scheduler();
  [[maybe_unused]] std::scoped_lock lock{scheduler.*mutex...};
  scheduler.*count += change;
}

// An explicit instantiation may name a private member.
template <auto count, auto... mutex>
struct SchedulerAccess {
  friend void change_task_count(int change) {
    add_to(count, change, mutex...);
  }
};
#if MLX_VERSION_NUMERIC >= 32005
template struct SchedulerAccess<&Scheduler::n_active_tasks_>;
#else
template struct SchedulerAccess<&Scheduler::n_active_tasks_, &Scheduler::mtx>;
#endif

// The evaluator sleeps while more than ten tasks are queued on any streams. We wait between slices
// instead, without the lock.
struct Unthrottled {
  static constexpr int kOffset = 1 << 30;

  Unthrottled() {
    change_task_count(-kOffset);
  }
  ~Unthrottled() {
    change_task_count(kOffset);
  }
};

#ifdef MLX_STATIC

// Has the tasks that are queued meanwhile report their own failures to the slice.
struct Listening {
  Listening(const std::shared_ptr<Slice>& slice, const Arrays&, Arrays&) {
    mlx_rs::FailureListener::current = slice.get();
  }
  ~Listening() {
    mlx_rs::FailureListener::current = nullptr;
  }
};

#else

// Without our patch a failure stays with its stream. So a last node takes it from there, before
// the slice's events are signalled, and blames the whole slice.
struct Listening {
  Listening(const std::shared_ptr<Slice>& slice, const Arrays& nodes, Arrays& roots) {
    std::vector<mx::Stream> streams;
    for (auto& node : nodes) {
      auto stream = node.primitive().stream();
      if (stream.device == mx::Device::cpu && !std::count(streams.begin(), streams.end(), stream)) {
        streams.push_back(stream);
      }
    }
    if (streams.empty()) {
      return;
    }
    auto collect = [slice, streams](const Arrays&, Arrays& outputs) {
      outputs[0].set_data(mx::allocator::malloc(0));
      for (auto stream : streams) {
        mx::scheduler::enqueue(stream, [slice, stream] {
          try {
            mx::scheduler::check_error(stream);
          } catch (const std::exception&) {
            slice->report(0, std::current_exception());
          }
        });
      }
    };
    auto last = std::make_shared<Replaced>(roots.back().primitive_ptr(), collect);
    roots = {mx::array({0}, mx::bool_, last, roots)};
  }
};

#endif

void add_event(Slice& slice, const mx::array& array) {
  auto& event = array.event();
  auto is_same = [&](const mx::Event& other) {
    return &event.cast<char>() == &other.cast<char>() && event.value() == other.value();
  };
  if (event.valid() && std::none_of(slice.events.rbegin(), slice.events.rend(), is_same)) {
    slice.events.push_back(event);
  }
}

} // namespace

std::shared_ptr<Slice> shim::submit(Arrays nodes, const Arrays& results, const Load& load) {
  auto is_over = [](const mx::array& result) { return !result.event().valid(); };
  if (nodes.empty() && std::all_of(results.begin(), results.end(), is_over)) {
    return nullptr;
  }
  auto slice = std::make_shared<Slice>(nodes, results, load);
  record(slice);
  if (!nodes.empty()) {
    check_not_forked();
    if (mx::cu::is_available()) {
      lock_while_cuda_thread_ends();
    }
    HiddenTracers hidden(nodes);
    guard(nodes);
    // A result that is queued elsewhere would make this stream wait for it.
    Arrays roots;
    std::copy_if(results.begin(), results.end(), std::back_inserter(roots), is_unscheduled);
    Listening listening(slice, nodes, roots);
    Unthrottled unthrottled;
    nodes.clear(); // A handle keeps a buffer from being donated.
    mx::async_eval(std::move(roots));
  }
  for (auto& result : results) {
    add_event(*slice, result);
  }
  return slice;
}
