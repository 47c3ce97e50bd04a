// CANN's calls that pass an allocation to another process, as torch.multiprocessing does with a tensor.
#include "sharing.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <random>

#include "common.h"

namespace {
constexpr int kCannotShare = 507899;  // ACL_ERROR_RT_DRV_INTERNAL_ERROR
constexpr size_t kCopyBytes = 1 << 16;

std::string shared_path(uint64_t number) { return emulator::session_path("memory-" + std::to_string(number)); }

// Zeros are skipped, so that memory which was never written takes no room in the file.
bool write_sparsely(int file, const char* data, size_t bytes) {
  for (size_t start = 0; start < bytes; start += kCopyBytes) {
    size_t length = std::min(kCopyBytes, bytes - start);
    bool is_blank = std::all_of(data + start, data + start + length, [](char byte) { return byte == 0; });
    if (!is_blank && pwrite(file, data + start, length, start) != static_cast<ssize_t>(length)) return false;
  }
  return true;
}

struct Imports {
  std::mutex lock;
  std::multimap<uint64_t, std::pair<void*, size_t>> mappings;
};
// Never destroyed: torch_npu closes its imports while the process exits.
Imports& imports = *new Imports;
}  // namespace

uint64_t emulator::share_pages(void* address, size_t bytes) {
  std::random_device random;
  uint64_t number = uint64_t{random()} << 32 | random() | 1;
  int file = open(shared_path(number).c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (file < 0) return 0;
  bool is_written = ftruncate(file, bytes) == 0 && write_sparsely(file, static_cast<char*>(address), bytes);
  close(file);
  if (is_written && map_shared_pages(number, address, &bytes)) return number;
  stop_sharing(number);
  return 0;
}

void* emulator::map_shared_pages(uint64_t number, void* address, size_t* bytes) {
  int file = open(shared_path(number).c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0) return nullptr;
  struct stat facts;
  *bytes = fstat(file, &facts) == 0 ? facts.st_size : 0;
  void* memory = mmap(address, *bytes, PROT_READ | PROT_WRITE, MAP_SHARED | (address ? MAP_FIXED : 0), file, 0);
  close(file);
  return memory == MAP_FAILED ? nullptr : memory;
}

void emulator::stop_sharing(uint64_t number) { unlink(shared_path(number).c_str()); }

extern "C" {
int aclrtIpcMemGetExportKey(void* memory, size_t bytes, char* key, size_t room) {
  uint64_t number = emulator::share_pages(memory, bytes);
  if (!number) return emulator::fail(kCannotShare, "cannot write shared memory in " + emulator::session_path(""));
  std::fill_n(key, room, 0);
  std::to_string(number).copy(key, room - 1);
  return 0;
}

int aclrtIpcMemImportByKey(void** out, const char* key) {
  uint64_t number = strtoull(key, nullptr, 10);
  size_t bytes;
  *out = emulator::map_shared_pages(number, nullptr, &bytes);
  if (!*out) return emulator::fail(kCannotShare, "the process that shared this memory has freed it");
  std::lock_guard<std::mutex> held(imports.lock);
  imports.mappings.insert({number, {*out, bytes}});
  return 0;
}

// Both sides call this: an importer to unmap the memory, and the owner before it frees it.
int aclrtIpcMemClose(const char* key) {
  uint64_t number = strtoull(key, nullptr, 10);
  std::lock_guard<std::mutex> held(imports.lock);
  auto found = imports.mappings.find(number);
  if (found == imports.mappings.end()) {
    emulator::stop_sharing(number);
    return 0;
  }
  munmap(found->second.first, found->second.second);
  imports.mappings.erase(found);
  return 0;
}
}
