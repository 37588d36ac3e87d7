// The work that the devices have been given and have not finished, and the arrays that have failed.
#pragma once

#include <mutex>

#include "graph.h"
#include "weak.h"

#ifdef MLX_STATIC
#include "src/task_owner.h"
#else
namespace mlx_rs {
struct FailureListener {
  virtual void report(uintptr_t node, std::exception_ptr failure) = 0;
};
} // namespace mlx_rs
#endif

namespace shim {

// How much a slice asks of a device. Its buffers are allocated as it is submitted.
struct Load {
  size_t nodes = 0, bytes = 0, bytes_read = 0;

  void operator+=(const Load& other) {
    nodes += other.nodes;
    bytes += other.bytes;
    bytes_read += other.bytes_read;
  }
};

// The nodes of one call to MLX's evaluator. It remembers their edges, which MLX discards, so that a
// failure can be passed on to what depends on it.
class Slice final : public mlx_rs::FailureListener {
 public:
  Slice(const Arrays& nodes, const Arrays& results, Load load);

  // Any thread may call this. A node that is not in the slice stands for all of them.
  void report(uintptr_t node, std::exception_ptr failure) override;

  const Load load;
  // Those not yet seen to be signalled.
  std::vector<mx::Event> events;
  // Set if one of the results has failed.
  std::exception_ptr failure;

 private:
  friend void settle();
  using Failures = std::unordered_map<uintptr_t, std::exception_ptr>;

  void spread(Failures& fresh);

  std::vector<WeakArray> outputs_;
  std::vector<uintptr_t> inputs_, results_;
  // Where each node's outputs and inputs end.
  std::vector<std::pair<uint32_t, uint32_t>> ends_;
  std::mutex mutex_;
  Failures reports_;
};

// One event of a slice.
struct Wait {
  std::shared_ptr<Slice> slice;
  mx::Event event;

  // It needs no lock.
  void block() const;
};

// Call this before the slice is submitted, and give it its events before the lock is released.
void record(std::shared_ptr<Slice> slice);

// Forgets the slices that have ended, and marks the arrays that failed with them.
void settle();

// What the slice still waits for.
std::optional<Wait> poll(const std::shared_ptr<Slice>& slice);

// The same after settling. If the slice has ended and a result has failed, this throws.
std::optional<Wait> unfinished(const std::shared_ptr<Slice>& slice);

// Throws if the array was marked when the journal was last settled.
void check_not_failed(const mx::array& array);

struct Backlog {
  size_t slices = 0;
  Load load;
  std::optional<Wait> oldest;
};
Backlog backlog_of(mx::Stream stream);

} // namespace shim
