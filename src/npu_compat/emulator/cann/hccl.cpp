// HCCL's C interface. Each call is complete when it returns.
#include <cstdio>
#include <numeric>
#include <random>

#include "common.h"
#include "communicator.h"
#include "graphs.h"
#include "reduce.h"

using namespace emulator;

namespace {
using Messages = std::vector<std::unique_ptr<Message>>;
constexpr int kNoRoot = -1;
constexpr uint64_t kUneven = UINT64_MAX;

// The arguments on which all ranks must agree.
struct Call {
  const char* name;
  uint64_t count;
  int type_code;
  int reduction = kNoReduction;
  int64_t root = kNoRoot;

  const DataType& type() const { return *data_type(type_code); }
  uint64_t bytes() const { return count * type().bytes; }

  void check(const Communicator& comm) const {
    if (!data_type(type_code)) throw Failure{kNotSupported, "HCCL takes no data type " + std::to_string(type_code)};
    if (reduction != kNoReduction && !(type().fold && (reduction != kProduct || type().multiplies)))
      throw Failure{kNotSupported, "HCCL does not support " + label()};
    if (root >= comm.size) throw Failure{kBadParameter, "the communicator has no rank " + std::to_string(root)};
  }

  std::string label() const {
    static const char* reductions[] = {", SUM", ", PRODUCT", ", MAX", ", MIN", ""};
    return name + ("(" + (count == kUneven ? "" : std::to_string(count) + " ")) + type().name +
           reductions[std::min<unsigned>(reduction, kNoReduction)] +
           (root == kNoRoot ? "" : ", root " + std::to_string(root)) + ")";
  }
};

// A refused call leaves the communicator usable. One that fails part-way ends it, and so tells the other ranks.
template <class Work>
int perform(Communicator* comm, const char* name, const Call& call, Work work) {
  bool begun = false;
  try {
    call.check(*comm);
    if (emulator::is_any_stream_captured())
      throw Failure{kNotSupported, std::string(name) + " is not emulated during graph capture"};
    begun = true;
    work();
  } catch (const Failure& failure) {
    if (begun) comm->leave(failure.reason);
    return fail(failure.code, failure.reason);
  }
  emulatorCount((std::string("collective:") + name).c_str());
  return 0;
}

// Every rank hears from every other, so that each of them notices a disagreement.
template <class Finish>
int collective(Communicator* comm, const Call& call, const std::function<std::vector<Bytes>()>& input, Finish finish) {
  return perform(comm, call.name, call, [&] {
    std::vector<uint32_t> everyone(comm->size);
    std::iota(everyone.begin(), everyone.end(), 0);
    comm->send(kCollective, everyone, call.label(), input());
    Messages messages;
    for (uint32_t peer : everyone) messages.push_back(comm->receive(kCollective, peer, call.label()));
    finish(messages);
  });
}

// For a collective whose input is `blocks` times the call's count. A graph may run it later, so `finish` holds copies.
template <class Finish>
int capturable(void* stream, Communicator* comm, const Call& call, const char* in, uint64_t blocks, Finish finish) {
  return emulator::submit(stream, [=] {
    return collective(comm, call, [&] { return std::vector<Bytes>{{in, blocks * call.bytes()}}; }, finish);
  });
}

// In rank order, so that all ranks get the same bits.
void reduce_into(char* out, const Messages& messages, const Call& call, uint64_t offset) {
  memcpy(out, messages[0]->data() + offset, call.bytes());
  for (size_t peer = 1; peer < messages.size(); ++peer)
    call.type().fold(out, messages[peer]->data() + offset, call.count, call.reduction);
}

void gather_into(char* out, const Messages& messages, const Call& call, uint64_t offset) {
  for (size_t peer = 0; peer < messages.size(); ++peer)
    memcpy(out + peer * call.bytes(), messages[peer]->data() + offset, call.bytes());
}

// The data of an uneven collective: a count for each rank, then each rank's part.
std::vector<Bytes> uneven_parts(const Communicator& comm, const Call& call, const char* in, const uint64_t* counts,
                                const uint64_t* starts) {
  std::vector<Bytes> parts = {{counts, comm.size * sizeof *counts}};
  for (uint32_t peer = 0; peer < comm.size; ++peer)
    parts.push_back({in + starts[peer] * call.type().bytes, counts[peer] * call.type().bytes});
  return parts;
}

void expect_count(const Communicator& comm, const Call& call, uint32_t peer, uint64_t sent, uint64_t expected) {
  if (sent != expected)
    throw Failure{kBadParameter, "EI0005: the arguments are inconsistent between ranks: in " + call.label() +
                                     ", rank " + std::to_string(peer) + " sends " + std::to_string(sent) +
                                     " and rank " + std::to_string(comm.rank) + " expects " + std::to_string(expected)};
}

const char* my_part(const Communicator& comm, const Call& call, const Messages& messages, uint32_t peer,
                    uint64_t expected) {
  auto counts = reinterpret_cast<const uint64_t*>(messages[peer]->data());
  expect_count(comm, call, peer, counts[comm.rank], expected);
  uint64_t before = std::accumulate(counts, counts + comm.rank, uint64_t{0});
  return reinterpret_cast<const char*>(counts + comm.size) + before * call.type().bytes;
}

// HcclSendRecvItem.
struct Transfer {
  int receives;
  char* buffer;
  uint64_t count;
  int type_code;
  uint32_t peer;
};

int transfer(Communicator* comm, const Transfer& item) {
  Call call = {"HcclSend", item.count, item.type_code};
  if (item.peer >= comm->size) return fail(kBadParameter, "the communicator has no rank " + std::to_string(item.peer));
  return perform(comm, item.receives ? "HcclRecv" : "HcclSend", call, [&] {
    if (item.receives) memcpy(item.buffer, comm->receive(kDirect, item.peer, call.label())->data(), call.bytes());
    else comm->send(kDirect, {item.peer}, call.label(), {{item.buffer, call.bytes()}});
  });
}

// Between HcclGroupStart and HcclGroupEnd, receives are put off until all sends are made.
thread_local int group_depth = 0;
thread_local std::vector<std::pair<Communicator*, Transfer>> put_off;

int start_transfer(Communicator* comm, const Transfer& item) {
  if (!item.receives || !group_depth) return transfer(comm, item);
  put_off.emplace_back(comm, item);
  return 0;
}
}  // namespace

extern "C" {
int HcclGetRootInfo(char* info) {
  std::random_device random;
  snprintf(info, 17, "%08x%08x", random(), random());
  return 0;
}
int HcclCommInitRootInfo(uint32_t size, const char* info, uint32_t rank, Communicator** out) {
  if (rank >= size) return fail(kBadParameter, "the rank is outside the communicator");
  try {
    *out = new Communicator(info, size, rank);
    return 0;
  } catch (const Failure& failure) {
    return fail(failure.code, failure.reason);
  }
}
int HcclCommInitRootInfoConfig(uint32_t size, const char* info, uint32_t rank, void*, Communicator** out) {
  return HcclCommInitRootInfo(size, info, rank, out);
}
// The object stays: torch_npu's watchdog may destroy a communicator on which another thread is waiting.
int HcclCommDestroy(Communicator* comm) {
  comm->leave("its process group was destroyed");
  return 0;
}
int HcclGetCommName(Communicator* comm, char* out) {
  strcpy(out, comm->id.c_str());
  return 0;
}
int HcclGetCommAsyncError(Communicator*, int* error) { return *error = 0; }
uint32_t HcclGetCommConfigCapability() { return 3; }  // Buffer size, determinism and name.
int HcclSetConfig() { return 0; }

int HcclAllReduce(char* in, char* out, uint64_t count, int type, int reduction, Communicator* comm, void* stream) {
  Call call = {__func__, count, type, reduction};
  return capturable(stream, comm, call, in, 1, [=](Messages& all) { reduce_into(out, all, call, 0); });
}
int HcclReduce(char* in, char* out, uint64_t count, int type, int reduction, uint32_t root, Communicator* comm,
               void* stream) {
  Call call = {__func__, count, type, reduction, root};
  return capturable(stream, comm, call, in, 1, [=](Messages& all) {
    if (comm->rank == root) reduce_into(out, all, call, 0);
  });
}
int HcclReduceScatter(char* in, char* out, uint64_t count, int type, int reduction, Communicator* comm, void* stream) {
  Call call = {__func__, count, type, reduction};
  return capturable(stream, comm, call, in, comm->size,
                    [=](Messages& all) { reduce_into(out, all, call, comm->rank * call.bytes()); });
}
int HcclAllGather(char* in, char* out, uint64_t count, int type, Communicator* comm, void* stream) {
  Call call = {__func__, count, type};
  return capturable(stream, comm, call, in, 1, [=](Messages& all) { gather_into(out, all, call, 0); });
}
int HcclAlltoAll(char* in, uint64_t count, int type, char* out, uint64_t out_count, int out_type, Communicator* comm,
                 void* stream) {
  if (count != out_count || type != out_type)
    return fail(kBadParameter, "HcclAlltoAll sends and receives the same count and data type");
  Call call = {__func__, count, type};
  return capturable(stream, comm, call, in, comm->size,
                    [=](Messages& all) { gather_into(out, all, call, comm->rank * call.bytes()); });
}
int HcclBroadcast(char* data, uint64_t count, int type, uint32_t root, Communicator* comm, void* stream) {
  Call call = {__func__, count, type, kNoReduction, root};
  return capturable(stream, comm, call, data, comm->rank == root, [=](Messages& all) {
    if (comm->rank != root) memcpy(data, all[root]->data(), call.bytes());
  });
}
int HcclScatter(char* in, char* out, uint64_t count, int type, uint32_t root, Communicator* comm, void* stream) {
  Call call = {__func__, count, type, kNoReduction, root};
  return capturable(stream, comm, call, in, comm->rank == root ? comm->size : 0,
                    [=](Messages& all) { memcpy(out, all[root]->data() + comm->rank * call.bytes(), call.bytes()); });
}

int HcclAlltoAllV(char* in, uint64_t* counts, uint64_t* starts, int type, char* out, uint64_t* out_counts,
                  uint64_t* out_starts, int out_type, Communicator* comm) {
  if (type != out_type) return fail(kBadParameter, "HcclAlltoAllV sends and receives the same data type");
  Call call = {__func__, kUneven, type};
  auto input = [&] { return uneven_parts(*comm, call, in, counts, starts); };
  return collective(comm, call, input, [&](Messages& all) {
    for (uint32_t peer = 0; peer < comm->size; ++peer)
      memcpy(out + out_starts[peer] * call.type().bytes, my_part(*comm, call, all, peer, out_counts[peer]),
             out_counts[peer] * call.type().bytes);
  });
}
int HcclReduceScatterV(char* in, uint64_t* counts, uint64_t* starts, char* out, uint64_t out_count, int type,
                       int reduction, Communicator* comm) {
  Call call = {__func__, kUneven, type, reduction};
  auto input = [&] { return uneven_parts(*comm, call, in, counts, starts); };
  return collective(comm, call, input, [&](Messages& all) {
    memcpy(out, my_part(*comm, call, all, 0, out_count), out_count * call.type().bytes);
    for (uint32_t peer = 1; peer < comm->size; ++peer)
      call.type().fold(out, my_part(*comm, call, all, peer, out_count), out_count, reduction);
  });
}
int HcclAllGatherV(char* in, uint64_t count, char* out, uint64_t* out_counts, uint64_t* out_starts, int type,
                   Communicator* comm) {
  Call call = {__func__, kUneven, type};
  auto input = [&] { return std::vector<Bytes>{{in, count * call.type().bytes}}; };
  return collective(comm, call, input, [&](Messages& all) {
    for (uint32_t peer = 0; peer < comm->size; ++peer) {
      expect_count(*comm, call, peer, all[peer]->size() / call.type().bytes, out_counts[peer]);
      memcpy(out + out_starts[peer] * call.type().bytes, all[peer]->data(), all[peer]->size());
    }
  });
}

int HcclSend(char* in, uint64_t count, int type, uint32_t to, Communicator* comm) {
  return start_transfer(comm, {false, in, count, type, to});
}
int HcclRecv(char* out, uint64_t count, int type, uint32_t from, Communicator* comm) {
  return start_transfer(comm, {true, out, count, type, from});
}
int HcclGroupStart() {
  ++group_depth;
  return 0;
}
int HcclGroupEnd() {
  if (!group_depth) return fail(kBadParameter, "HcclGroupEnd has no HcclGroupStart");
  if (--group_depth) return 0;
  int result = 0;
  for (auto& entry : put_off) result = result ? result : transfer(entry.first, entry.second);
  put_off.clear();
  return result;
}
int HcclBatchSendRecv(Transfer* items, uint32_t count, Communicator* comm) {
  int result = HcclGroupStart();
  for (uint32_t i = 0; i < count && !result; ++i) result = start_transfer(comm, items[i]);
  int ended = HcclGroupEnd();
  return result ? result : ended;
}
}
