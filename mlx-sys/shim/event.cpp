// An evaluation: a graph's slices, submitted one at a time, and the waits between them.
#include "slices.h"

using namespace shim;

namespace {

class Evaluation {
 public:
  explicit Evaluation(Arrays results) : steps_{{std::move(results)}} {}
  // One that only stands for a wait.
  explicit Evaluation(Wait wait) : waits{std::move(wait)} {}

  bool is_submitted() const {
    return steps_.empty();
  }

  // Submits one slice or none, and returns what has to end before the next call can do more. The
  // evaluation is over when that is nothing and it was submitted before the call.
  std::optional<Wait> advance() {
    if (failure_) {
      std::rethrow_exception(failure_);
    }
    try {
      auto wait = next_wait();
      if (wait) {
        check_not_forked();
      }
      return wait;
    } catch (...) {
      failure_ = std::current_exception();
      steps_.clear();
      throw;
    }
  }

  void submit_all() {
    while (!is_submitted()) {
      auto wait = advance();
      if (!is_submitted()) {
        // Even with nothing to wait for, other threads get a turn.
        Unlocked unlocked;
        if (wait) {
          wait->block();
        }
      }
    }
  }

  void finish() {
    submit_all();
    while (auto wait = advance()) {
      Unlocked unlocked;
      wait->block();
    }
  }

  // The last slice's events. They never change once it is submitted, and so need no lock.
  std::vector<Wait> waits;

 private:
  std::optional<Wait> next_wait() {
    if (latest_ && (is_submitted() || latest_is_fallible_)) {
      if (auto wait = unfinished(latest_)) {
        return wait;
      }
    }
    if (is_submitted()) {
      return {};
    }
    settle();
    auto nodes = unscheduled_below(steps_.back().results);
    auto load = load_of(nodes);
    if (!std::exchange(is_cut_, true) && !is_one_gpu_slice(nodes, load)) {
      if (auto earlier = cut(nodes, steps_.back().results); !earlier.empty()) {
        std::move(earlier.begin(), earlier.end(), std::back_inserter(steps_));
        nodes = unscheduled_below(steps_.back().results);
        load = load_of(nodes);
      }
    }
    if (auto wait = obstacle(nodes, load)) {
      return wait;
    }
    latest_ = submit(std::move(nodes), steps_.back().results, load);
    latest_is_fallible_ = steps_.back().is_fallible;
    steps_.pop_back();
    if (is_submitted() && latest_) {
      for (auto& event : latest_->events) {
        waits.push_back({latest_, event});
      }
    }
    return {};
  }

  // Last first.
  std::vector<Step> steps_;
  bool is_cut_ = false, latest_is_fallible_ = false;
  std::shared_ptr<Slice> latest_;
  std::exception_ptr failure_;
};

} // namespace

void shim::evaluate(const Arrays& arrays) {
  Evaluation(arrays).finish();
  // Otherwise MLX would ask the device about each of them when it is next used.
  for (auto& array : arrays) {
    if (array.status() == mx::array::evaluated) {
      array.attach_event({});
      array.set_status(mx::array::available);
    }
  }
}

int mlx_rs_evaluate(mlx_vector_array arrays) {
  return guarded([&] { evaluate(unwrap<Arrays>(arrays)); });
}

int mlx_rs_event_new(mlx_rs_event* res, mlx_vector_array arrays) {
  return guarded([&] { res->ctx = new Evaluation(unwrap<Arrays>(arrays)); });
}

int mlx_rs_schedule(mlx_rs_event* res, mlx_vector_array arrays, bool finish) {
  return guarded([&] {
    auto evaluation = std::make_unique<Evaluation>(unwrap<Arrays>(arrays));
    finish ? evaluation->finish() : evaluation->submit_all();
    res->ctx = evaluation.release();
  });
}

int mlx_rs_event_finish(mlx_rs_event event) {
  return guarded([&] { unwrap<Evaluation>(event).finish(); });
}

int mlx_rs_event_poll(mlx_rs_progress* res, mlx_rs_event event) {
  return guarded([&] {
    auto& evaluation = unwrap<Evaluation>(event);
    auto wait = evaluation.is_submitted() ? std::nullopt : evaluation.advance();
    if (!wait && evaluation.is_submitted()) {
      wait = evaluation.advance();
    }
    *res = {!wait && evaluation.is_submitted()};
    if (wait) {
      auto stream = wait->event.stream();
      res->stream = stream.index;
      res->obstacle.ctx = new Evaluation(backlog_of(stream).oldest.value_or(*wait));
    }
  });
}

void mlx_rs_event_wait(mlx_rs_event event) {
  for (auto& wait : unwrap<Evaluation>(event).waits) {
    wait.block();
  }
}

int mlx_rs_event_is_signaled(bool* res, mlx_rs_event event) {
  return guarded([&] {
    auto& evaluation = unwrap<Evaluation>(event);
    try {
      *res = evaluation.is_submitted() && !evaluation.advance();
    } catch (const std::exception&) {
      *res = true;
    }
  });
}

int mlx_rs_event_check(mlx_rs_event event) {
  return guarded([&] { unwrap<Evaluation>(event).advance(); });
}

int mlx_rs_event_free(mlx_rs_event event) {
  delete static_cast<Evaluation*>(event.ctx);
  return 0;
}

int mlx_rs_release_buffers(mlx_stream handle) {
  return guarded([&] {
    auto stream = unwrap<mx::Stream>(handle);
    settle();
    if (stream.device == mx::Device::gpu && backlog_of(stream).slices == 0) {
      mx::synchronize(stream);
    }
  });
}
