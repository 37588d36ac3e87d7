// How a rank of a distributed program starts and ends.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "mlx/distributed/distributed.h"
#include "support.h"

int mlx_rs_distributed_init(mlx_distributed_group* res, bool strict, const char* backend) {
  return shim::guarded([&] {
    shim::Unlocked unlocked;
    res->ctx = new mx::distributed::Group(mx::distributed::init(strict, backend));
  });
}

int mlx_rs_exit_at_once_on_failure(void) {
#ifdef __GLIBC__
  on_exit(
      [](int status, void*) {
        if (status != 0) {
          fflush(nullptr);
          _exit(status);
        }
      },
      nullptr);
#endif
  return 0;
}

int mlx_rs_finalize_mpi(void) {
  // MLX loads the library globally, and only when asked about it.
  auto finalize = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "MPI_Finalize"));
  if (finalize) {
    finalize();
  }
  return 0;
}
