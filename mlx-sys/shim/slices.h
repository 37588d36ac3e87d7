// Cutting a graph into slices, and handing one to MLX's evaluator without waiting for a device.
#pragma once

#include "journal.h"

namespace shim {

// A slice that is planned: whatever is unevaluated below its results.
struct Step {
  Arrays results;
  // Whether it may fail for some values. The next step then waits for it.
  bool is_fallible = false;
};

// The unevaluated nodes, each after its inputs. It throws if they can have no value.
Arrays unscheduled_below(const Arrays& results);

Load load_of(const Arrays& nodes);

// A quick test that the nodes need no cut. A GPU's steps are often bound by the host.
bool is_one_gpu_slice(const Arrays& nodes, const Load& load);

// Steps that compute most of `nodes`, last first, or none if they can be one slice.
std::vector<Step> cut(const Arrays& nodes, const Arrays& results);

// What must end before the nodes may be submitted.
std::optional<Wait> obstacle(const Arrays& nodes, const Load& load);

// Submits the nodes. The slice ends when all of `results` have, and is null if they have already.
std::shared_ptr<Slice> submit(Arrays nodes, const Arrays& results, const Load& load);

} // namespace shim
