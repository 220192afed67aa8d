#include "formats/pickle/globals.hpp"

#include <algorithm>

#include "formats/pickle/access.hpp"
#include "lib/base/text.hpp"

namespace shardkit::pickle {
namespace {

bool is_always_installed(std::string_view package) {
  // These are the modules of Python's own library that pickles name, some as Python 2 called them.
  static const std::vector<std::string> standard = split(
      "__builtin__ _codecs _collections _collections_abc _ctypes _datetime _decimal _functools "
      "_io _operator _pickle _queue _random _socket _sre _struct _thread _weakrefset abc "
      "argparse array ast asyncio base64 bdb binascii builtins bz2 cProfile calendar cmath code "
      "codecs collections concurrent configparser contextlib copy copy_reg copyreg ctypes "
      "dataclasses datetime decimal email enum exceptions fractions functools gzip hashlib "
      "heapq http importlib inspect io ipaddress itertools json logging lzma marshal math "
      "multiprocessing nt numbers operator optparse os pathlib pdb pickle posix posixpath "
      "profile pty pydoc queue random re runpy shutil socket statistics string struct "
      "subprocess sys tempfile threading time timeit traceback types typing urllib UserDict "
      "UserList UserString uuid warnings weakref webbrowser xml zipfile zlib zoneinfo",
      ' ');
  return package == "torch" || package == "numpy" ||
         std::find(standard.begin(), standard.end(), package) != standard.end();
}

bool has_class_starting(const std::set<std::string>& classes, const std::string& prefix) {
  const auto next = classes.lower_bound(prefix);
  return next != classes.end() && next->starts_with(prefix);
}

}  // namespace

std::vector<std::string> required_versions(const std::set<std::string>& classes) {
  std::vector<std::string> needs;
  if (has_class_starting(classes, "pathlib._local.")) needs.emplace_back("Python 3.13 or later");
  if (classes.contains("pathlib.WindowsPath") || classes.contains("pathlib._local.WindowsPath")) {
    needs.emplace_back("Windows");
  }
  // NumPy 2 renamed numpy.core, and version 1.26 also knows the new name.
  if (has_class_starting(classes, "numpy._core.")) needs.emplace_back("NumPy 1.26 or later");
  return needs;
}

std::vector<std::string> required_packages(const std::set<std::string>& classes) {
  constexpr size_t kMostNamed = 8;
  constexpr size_t kMostNameBytes = 100;
  std::set<std::string> packages;
  for (const std::string& name : classes) packages.insert(name.substr(0, name.find('.')));
  std::vector<std::string> needs;
  for (const std::string& package : packages) {
    if (needs.size() == kMostNamed) break;
    if (package == "__main__") {
      needs.emplace_back("the classes of the script that saved it");
    } else if (!is_always_installed(package)) {
      needs.push_back("the package " + printable(shorten(package, kMostNameBytes)));
    }
  }
  return needs;
}

std::vector<std::string> requirements_of(std::span<const Value> globals) {
  std::set<std::string> classes;
  for (const Value& global : globals) classes.insert(full_name(global));
  std::vector<std::string> needs = required_versions(classes);
  for (std::string& package : required_packages(classes)) needs.push_back(std::move(package));
  return needs;
}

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
