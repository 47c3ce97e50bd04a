// Memory that several processes map. It lives in a file in the session's folder, under a random number.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

// Moves the pages at `address` into a new file, without changing their address or contents. Returns 0 on failure.
uint64_t share_pages(void* address, size_t bytes);

// Maps the whole file, at `address` unless that is null, and gives its size. Returns null on failure.
void* map_shared_pages(uint64_t number, void* address, size_t* bytes);

// Those who have mapped the pages keep them, and nobody else can get them.
void stop_sharing(uint64_t number);

}  // namespace emulator
