#include "formats/pickle/suspects.hpp"

#include <set>

#include "formats/pickle/access.hpp"

namespace shardkit::pickle {

std::vector<std::string> suspect_callables(std::span<const Value> globals) {
  static const std::set<std::string_view> modules = {
      "asyncio",    "bdb", "code",   "commands", "cProfile",  "ctypes",  "http",   "importlib",
      "marshal",    "nt",  "os",     "pdb",      "pickle",    "_pickle", "pip",    "posix",
      "profile",    "pty", "pydoc",  "requests", "runpy",     "shutil",  "socket", "_socket",
      "subprocess", "sys", "timeit", "urllib",   "webbrowser"};
  static const std::set<std::string_view> names = {"builtins.__import__",
                                                   "builtins.breakpoint",
                                                   "builtins.compile",
                                                   "builtins.eval",
                                                   "builtins.exec",
                                                   "builtins.execfile",
                                                   "builtins.globals",
                                                   "builtins.open",
                                                   "_io.open",
                                                   "io.open",
                                                   "operator.attrgetter",
                                                   "operator.methodcaller",
                                                   "torch.hub.load",
                                                   "types.CodeType"};
  constexpr size_t kMostNamed = 8;
  std::set<std::string> found;
  for (const Value& global : globals) {
    std::string name = full_name(global);
    const std::string_view package = global.module().substr(0, global.module().find('.'));
    if (found.size() < kMostNamed && (modules.contains(package) || names.contains(name))) {
      found.insert(std::move(name));
    }
  }
  return {found.begin(), found.end()};
}

}  // namespace shardkit::pickle
