// Graph capture, as the other parts of the emulated CANN meet it.
#pragma once

#include <functional>

namespace emulator {

// Returns 0, or the code of `fail`.
using Task = std::function<int()>;

// Adds the task to the graph if `stream` is being captured, and otherwise runs it.
int submit(void* stream, const Task& task);

bool is_any_stream_captured();

// An event that is recorded in a capture draws each stream that waits for it into that capture.
void note_record(void* event, void* stream);
void forget_event(void* event);

// Each returns 0, or the error that CANN gives for the call during a capture.
int refuse_captured_stream(void* stream);
int refuse_captured_event(void* event);
int refuse_blocking_memory_call();

}  // namespace emulator
