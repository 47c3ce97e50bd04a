// A card's memory, in the host's. Each process has the whole card to itself.
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "common.h"
#include "graphs.h"
#include "sharing.h"

namespace {
constexpr int kInvalidParameter = 100000, kNoMemory = 207001;
constexpr size_t kCardBytes = size_t{64} << 30;

struct Block {
  size_t bytes;
  int device;  // -1 for an address range, which takes none of a card's memory.
};

class Ledger {
 public:
  static Ledger& get() {
    static Ledger* ledger = new Ledger;  // Never destroyed: torch_npu frees memory while the process exits.
    return *ledger;
  }
  size_t used(int device) {
    std::lock_guard<std::mutex> held(lock_);
    return used_[device];
  }
  bool add(void* key, Block block) {
    std::lock_guard<std::mutex> held(lock_);
    if (block.device >= 0 && block.bytes > kCardBytes - used_[block.device]) return false;
    used_[block.device] += block.bytes;
    blocks_[key] = block;
    return true;
  }
  // The block's size, or 0 if there is none.
  size_t remove(void* key) {
    std::lock_guard<std::mutex> held(lock_);
    auto found = blocks_.find(key);
    if (found == blocks_.end()) return 0;
    Block block = found->second;
    used_[block.device] -= block.bytes;
    blocks_.erase(found);
    return block.bytes;
  }

 private:
  Ledger() {
    auto unlock = [] { get().lock_.unlock(); };
    pthread_atfork([] { get().lock_.lock(); }, unlock, unlock);
  }
  std::mutex lock_;
  std::map<void*, Block> blocks_;
  std::map<int, size_t> used_;
};

int card() { return std::max(emulator::current_device(), 0); }

// Pages cost the host nothing until they are written.
void* map_pages(void* at, size_t bytes, int access) {
  return mmap(at, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0), -1, 0);
}

int allocate(void** out, Block block, int access) {
  // Refuse before mapping: qemu keeps a record of every mapped page, so a huge request would exhaust the host.
  if (block.device >= 0 && block.bytes > kCardBytes - Ledger::get().used(block.device)) return kNoMemory;
  void* memory = map_pages(nullptr, block.bytes, access);
  if (memory == MAP_FAILED) return kNoMemory;
  if (!Ledger::get().add(memory, block)) {
    munmap(memory, block.bytes);
    return kNoMemory;
  }
  *out = memory;
  return 0;
}

int release(void* memory) {
  size_t bytes = Ledger::get().remove(memory);
  return bytes && munmap(memory, bytes) == 0 ? 0 : kInvalidParameter;
}

// A piece of physical memory, for expandable_segments. It has no pages until it is mapped or shared.
struct Physical {
  size_t bytes = 0;  // 0 for one that another process owns.
  void* address = nullptr;
  uint64_t shared_number = 0;
};

// A mapped range may start where its reservation does, so it is filed under the next byte.
void* mapping_key(void* address) { return static_cast<char*>(address) + 1; }
}  // namespace

extern "C" {
int aclrtGetMemInfo(int, size_t* free_bytes, size_t* total) {
  *total = kCardBytes;
  *free_bytes = kCardBytes - Ledger::get().used(card());
  return 0;
}

int aclrtMalloc(void** out, size_t bytes, int) { return allocate(out, {bytes, card()}, PROT_READ | PROT_WRITE); }
int aclrtMallocAlign32(void** out, size_t bytes, int policy) { return aclrtMalloc(out, bytes, policy); }
int aclrtFree(void* memory) { return release(memory); }
int aclrtMallocHost(void** out, size_t bytes) { return posix_memalign(out, 512, bytes) ? kNoMemory : 0; }
int aclrtFreeHost(void* memory) {
  free(memory);
  return 0;
}

int aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t bytes, int, void* stream) {
  if (bytes > room) return emulator::fail(kInvalidParameter, "the copy is longer than its destination");
  return emulator::submit(stream, [=] {
    memmove(to, from, bytes);
    return 0;
  });
}
int aclrtMemcpy(void* to, size_t room, const void* from, size_t bytes, int kind) {
  if (int code = emulator::refuse_blocking_memory_call()) return code;
  return aclrtMemcpyAsync(to, room, from, bytes, kind, nullptr);
}
int aclrtMemset(void* to, size_t, int value, size_t bytes) {
  if (int code = emulator::refuse_blocking_memory_call()) return code;
  memset(to, value, bytes);
  return 0;
}

// For expandable_segments.
int aclrtReserveMemAddress(void** out, size_t bytes) { return allocate(out, {bytes, -1}, PROT_NONE); }
int aclrtReleaseMemAddress(void* address) { return release(address); }
int aclrtMallocPhysical(Physical** handle, size_t bytes) {
  *handle = new Physical{bytes};
  if (Ledger::get().add(*handle, {bytes, card()})) return 0;
  delete *handle;
  return kNoMemory;
}
int aclrtFreePhysical(Physical* handle) {
  if (handle->bytes && handle->shared_number) emulator::stop_sharing(handle->shared_number);
  Ledger::get().remove(handle);
  delete handle;
  return 0;
}
int aclrtMemExportToShareableHandle(Physical* handle, int, uint64_t, uint64_t* out) {
  if (!handle->shared_number) handle->shared_number = emulator::share_pages(handle->address, handle->bytes);
  *out = handle->shared_number;
  return *out ? 0 : kNoMemory;
}
int aclrtMemImportFromShareableHandle(uint64_t number, int, Physical** handle) {
  *handle = new Physical{0, nullptr, number};
  return 0;
}
int aclrtMapMem(void* address, size_t bytes, size_t, Physical* handle) {
  handle->address = address;
  if (handle->shared_number && !emulator::map_shared_pages(handle->shared_number, address, &bytes))
    return emulator::fail(kInvalidParameter, "the process that shared this memory has freed it");
  if (mprotect(address, bytes, PROT_READ | PROT_WRITE)) return kNoMemory;
  Ledger::get().add(mapping_key(address), {bytes, -1});
  return 0;
}
int aclrtUnmapMem(void* address) {
  size_t bytes = Ledger::get().remove(mapping_key(address));
  return map_pages(address, bytes, PROT_NONE) == MAP_FAILED ? kInvalidParameter : 0;
}
}
