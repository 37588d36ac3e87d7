// Preloaded on Linux, this runs thread-local destructors in the order that they have on macOS.
//
// There C++ registers each of its destructors with the system. Rust keeps a list of its own, and
// registers one function for the whole list when the thread's first entry appears.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>

typedef void Destructor(void*);

struct Entry {
  Destructor* destroy;
  void* object;
  struct Entry* earlier;
};

static __thread struct Entry* latest;
static __thread int has_list;

// The entry point of C++, which goes straight to glibc.
int __cxa_thread_atexit(Destructor* destroy, void* object, void* module) {
  int (*next)(Destructor*, void*, void*) = dlsym(RTLD_NEXT, "__cxa_thread_atexit_impl");
  return next(destroy, object, module);
}

static void destroy_list(void* unused) {
  for (struct Entry* entry; (entry = latest); free(entry)) {
    latest = entry->earlier;
    entry->destroy(entry->object);
  }
  has_list = 0;
}

// The entry point of Rust.
int __cxa_thread_atexit_impl(Destructor* destroy, void* object, void* module) {
  struct Entry* entry = malloc(sizeof *entry);
  *entry = (struct Entry){destroy, object, latest};
  latest = entry;
  return has_list++ ? 0 : __cxa_thread_atexit(destroy_list, NULL, module);
}
