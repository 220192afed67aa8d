/// slow-mount FOLDER MOUNT_POINT MILLISECONDS shows FOLDER through FUSE, and answers each request
/// of the kernel so much later. Requests wait side by side, as they do for a server. It runs until
/// it gets SIGTERM.
#define FUSE_USE_VERSION 312
#include <dirent.h>
#include <fcntl.h>
#include <fuse.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <string>
#include <thread>

namespace {

std::string backing_folder;
std::chrono::milliseconds delay;

/// Waits, makes the call, and gives its result as FUSE wants it.
template <class Call>
int answer(const Call& call) {
  std::this_thread::sleep_for(delay);
  const auto result = call();
  return result < 0 ? -errno : static_cast<int>(result);
}

std::string backing(const char* path) { return backing_folder + path; }
int descriptor(const fuse_file_info* file) { return static_cast<int>(file->fh); }

int open_file(const char* path, mode_t mode, fuse_file_info* file) {
  const int fd = answer([&] { return open(backing(path).c_str(), file->flags & ~O_DIRECT, mode); });
  file->fh = fd;
  return fd < 0 ? fd : 0;
}

int list(const char* path, void* names, fuse_fill_dir_t add, off_t /*offset*/,
         fuse_file_info* /*file*/, fuse_readdir_flags /*flags*/) {
  return answer([&] {
    DIR* const folder = opendir(backing(path).c_str());
    if (folder == nullptr) return -1;
    while (const dirent* item = readdir(folder)) add(names, item->d_name, nullptr, 0, {});
    return closedir(folder);
  });
}

fuse_operations operations() {
  fuse_operations all{};
  all.getattr = [](const char* path, struct stat* status, fuse_file_info*) {
    return answer([&] { return lstat(backing(path).c_str(), status); });
  };
  all.mkdir = [](const char* path, mode_t mode) {
    return answer([&] { return mkdir(backing(path).c_str(), mode); });
  };
  all.unlink = [](const char* path) {
    return answer([&] { return unlink(backing(path).c_str()); });
  };
  all.rmdir = [](const char* path) { return answer([&] { return rmdir(backing(path).c_str()); }); };
  all.rename = [](const char* from, const char* to, unsigned flags) {
    return answer([&] {
      return renameat2(AT_FDCWD, backing(from).c_str(), AT_FDCWD, backing(to).c_str(), flags);
    });
  };
  all.chmod = [](const char* path, mode_t mode, fuse_file_info*) {
    return answer([&] { return chmod(backing(path).c_str(), mode); });
  };
  all.truncate = [](const char* path, off_t size, fuse_file_info*) {
    return answer([&] { return truncate(backing(path).c_str(), size); });
  };
  all.open = [](const char* path, fuse_file_info* file) { return open_file(path, 0, file); };
  all.create = open_file;
  all.read = [](const char*, char* into, size_t count, off_t offset, fuse_file_info* file) {
    return answer([&] { return pread(descriptor(file), into, count, offset); });
  };
  all.write = [](const char*, const char* bytes, size_t count, off_t offset, fuse_file_info* file) {
    return answer([&] { return pwrite(descriptor(file), bytes, count, offset); });
  };
  all.fallocate = [](const char*, int, off_t offset, off_t length, fuse_file_info* file) {
    return answer([&] { return ftruncate(descriptor(file), offset + length); });
  };
  all.fsync = [](const char*, int, fuse_file_info* file) {
    return answer([&] { return fsync(descriptor(file)); });
  };
  all.release = [](const char*, fuse_file_info* file) {
    return answer([&] { return close(descriptor(file)); });
  };
  all.readdir = list;
  return all;
}

}  // namespace

int main(int count, char** words) {
  if (count != 4) {
    std::fputs("usage: slow-mount FOLDER MOUNT_POINT MILLISECONDS\n", stderr);
    return 2;
  }
  backing_folder = words[1];
  delay = std::chrono::milliseconds(std::stoi(words[3]));
  std::string foreground = "-f";
  std::string options = "-omax_threads=256";
  std::array for_fuse{words[0], foreground.data(), options.data(), words[2]};
  const fuse_operations all = operations();
  return fuse_main(static_cast<int>(for_fuse.size()), for_fuse.data(), &all, nullptr);
}
