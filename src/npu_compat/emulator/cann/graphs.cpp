// Graph capture and replay. The rules are those of CANN's runtime guide, "single stream capture" and "cross stream
// capture", and the error codes those of its rt_error_codes.h.
#include "graphs.h"

#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "common.h"

// guest/capture.py reads this before every kernel, which is cheaper than a call.
extern "C" {
int emulatorOpenCaptures = 0;
}

namespace {
constexpr int kUnjoined = 107025, kStreamCaptured = 107027, kEventCaptured = 107028, kNotCaptured = 107029,
              kModeForbids = 107030, kKernelFailed = 507011;
enum Mode { kGlobal, kThreadLocal, kRelaxed };

struct Graph {
  unsigned id;
  int device, mode;
  void* origin;
  std::thread::id thread;
  std::vector<emulator::Task> tasks;
  // For each stream, the tasks that are sure to be done once that stream is.
  std::map<void*, std::set<size_t>> done_by;
};

struct Recorded {
  Graph* graph;
  std::set<size_t> done;
};

struct Captures {
  std::recursive_mutex lock;
  std::map<void*, Graph*> streams;
  std::map<void*, Recorded> events;
  unsigned graphs_made = 0;
  std::set<unsigned> destroyed;
};

Captures& captures() {
  static Captures* all = new Captures;  // Never destroyed: torch_npu frees events while the process exits.
  return *all;
}

using Held = std::lock_guard<std::recursive_mutex>;

Graph* graph_of(void* stream) {
  if (!emulatorOpenCaptures) return nullptr;
  Held held(captures().lock);
  auto found = captures().streams.find(stream);
  return found == captures().streams.end() ? nullptr : found->second;
}

thread_local int thread_mode = kGlobal;
int (*run_kernel)(unsigned graph, unsigned number) = nullptr;
}  // namespace

int emulator::submit(void* stream, const Task& task) {
  Graph* graph = graph_of(stream);
  if (!graph) return task();
  Held held(captures().lock);
  graph->done_by[stream].insert(graph->tasks.size());
  graph->tasks.push_back(task);
  return 0;
}

bool emulator::is_any_stream_captured() { return emulatorOpenCaptures; }

void emulator::note_record(void* event, void* stream) {
  if (!emulatorOpenCaptures) return;
  Held held(captures().lock);
  if (Graph* graph = graph_of(stream)) captures().events[event] = {graph, graph->done_by[stream]};
  else captures().events.erase(event);
}

void emulator::forget_event(void* event) { note_record(event, nullptr); }

int emulator::refuse_captured_stream(void* stream) {
  return graph_of(stream) ? fail(kStreamCaptured, "the host cannot wait for a stream that is being captured") : 0;
}

int emulator::refuse_captured_event(void* event) {
  if (!emulatorOpenCaptures) return 0;
  Held held(captures().lock);
  if (!captures().events.count(event)) return 0;
  return fail(kEventCaptured, "the host cannot wait for an event that was recorded in a capture");
}

int emulator::refuse_blocking_memory_call() {
  if (!emulatorOpenCaptures || thread_mode == kRelaxed) return 0;
  Held held(captures().lock);
  for (auto& [stream, graph] : captures().streams) {
    bool is_own = graph->thread == std::this_thread::get_id();
    if (is_own ? graph->mode != kRelaxed : graph->mode == kGlobal && thread_mode == kGlobal)
      return fail(kModeForbids, "the capture mode forbids a blocking copy");
  }
  return 0;
}

extern "C" {
int aclmdlRICaptureBegin(void* stream, int mode) {
  Held held(captures().lock);
  if (graph_of(stream)) return emulator::fail(kStreamCaptured, "the stream is already being captured");
  captures().streams[stream] =
      new Graph{++captures().graphs_made, emulator::current_device(), mode, stream, std::this_thread::get_id(), {}, {}};
  ++emulatorOpenCaptures;
  return 0;
}

int aclmdlRICaptureGetInfo(void* stream, int* is_active, Graph** out) {
  Graph* graph = graph_of(stream);
  if (is_active) *is_active = graph != nullptr;
  if (out) *out = graph;
  return 0;
}

int aclmdlRICaptureEnd(void* stream, Graph** out) {
  Held held(captures().lock);
  Graph* graph = graph_of(stream);
  if (!graph || graph->origin != stream) return emulator::fail(kNotCaptured, "no capture began on this stream");
  auto& streams = captures().streams;
  auto& events = captures().events;
  for (auto at = streams.begin(); at != streams.end();) at = at->second == graph ? streams.erase(at) : ++at;
  for (auto at = events.begin(); at != events.end();) at = at->second.graph == graph ? events.erase(at) : ++at;
  --emulatorOpenCaptures;
  *out = graph;
  if (graph->done_by[stream].size() == graph->tasks.size()) return 0;
  return emulator::fail(kUnjoined, "the capturing stream must wait for each stream that joined its capture");
}

int aclmdlRICaptureThreadExchangeMode(int* mode) {
  std::swap(*mode, thread_mode);
  return 0;
}

int aclmdlRIExecuteAsync(Graph* graph, void* stream) {
  if (graph_of(stream)) return emulator::fail(kStreamCaptured, "a graph cannot be replayed during a capture");
  for (auto& task : graph->tasks)
    if (int code = task()) return code;
  return 0;
}

int aclmdlRIGetId(Graph* graph, unsigned* id) {
  *id = graph->id;
  return 0;
}

int aclmdlRIDestroy(Graph* graph) {
  Held held(captures().lock);
  captures().destroyed.insert(graph->id);
  delete graph;
  return 0;
}

int aclrtStreamWaitEvent(void* stream, void* event) {
  if (!emulatorOpenCaptures) return 0;
  Held held(captures().lock);
  auto found = captures().events.find(event);
  if (found == captures().events.end()) return 0;
  auto& [graph, done] = found->second;
  captures().streams[stream] = graph;
  graph->done_by[stream].insert(done.begin(), done.end());
  return 0;
}

// All work is done by the time its call returns, so a wait has only to be allowed.
int aclrtSynchronizeStream(void* stream) { return emulator::refuse_captured_stream(stream); }
int aclrtSynchronizeStreamWithTimeout(void* stream) { return aclrtSynchronizeStream(stream); }
int aclrtSynchronizeEvent(void* event) { return emulator::refuse_captured_event(event); }
int aclrtSynchronizeDevice() {
  if (!emulatorOpenCaptures) return 0;
  Held held(captures().lock);
  for (auto& [stream, graph] : captures().streams)
    if (graph->device == emulator::current_device()) return emulator::refuse_captured_stream(stream);
  return 0;
}
int aclrtSynchronizeDeviceWithTimeout() { return aclrtSynchronizeDevice(); }

// The rest is for guest/capture.py, which keeps the kernels of each graph and runs them by number.

void emulatorOnReplay(int (*callback)(unsigned, unsigned)) { run_kernel = callback; }

// The id of the graph that captures `stream`, or 0.
unsigned emulatorGraphOf(void* stream) {
  Graph* graph = graph_of(stream);
  return graph ? graph->id : 0;
}

void emulatorSubmitKernel(void* stream, unsigned graph, unsigned number) {
  emulator::submit(stream, [=] { return run_kernel(graph, number); });
}

int emulatorKernelFailed(const char* reason) { return emulator::fail(kKernelFailed, reason); }

// A graph may be destroyed after Python has ended, so Python asks instead of being told.
bool emulatorGraphExists(unsigned id) {
  Held held(captures().lock);
  return !captures().destroyed.count(id);
}
}
