/// A library for LD_PRELOAD. It appends a line to the file OPEN_LOG for each file that a program
/// opens and each folder that it lists.
#include <dlfcn.h>
#include <sys/types.h>

#include <cstdio>
#include <cstdlib>

namespace {

void log_call(const char* verb, const char* path) {
  if (std::FILE* log = std::fopen(std::getenv("OPEN_LOG"), "a")) {
    std::fprintf(log, "%s %s\n", verb, path);
    std::fclose(log);
  }
}

}  // namespace

extern "C" {

int open(const char* path, int flags, mode_t mode) {
  log_call("open", path);
  return reinterpret_cast<int (*)(const char*, int, ...)>(dlsym(RTLD_NEXT, "open"))(path, flags,
                                                                                    mode);
}

void* opendir(const char* path) {
  log_call("list", path);
  return reinterpret_cast<void* (*)(const char*)>(dlsym(RTLD_NEXT, "opendir"))(path);
}
}
