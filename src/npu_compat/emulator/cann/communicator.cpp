#include "communicator.h"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <climits>
#include <cstdio>
#include <cstring>

#include "common.h"
#include "presence.h"

namespace emulator {
namespace {
// HCCL's default for a collective. It serves for joining too, since an emulated rank is far slower than a real one.
constexpr const char* kPatienceSeconds = "1836";
constexpr long kLookAroundNanoseconds = 100'000'000;

Failure system_failure(const std::string& action) {
  return {kSystemCall, "cannot " + action + " in " + session_path("") + ": " + strerror(errno)};
}

bool write_all(int file, Bytes bytes) {
  for (uint64_t done = 0; done < bytes.size;) {
    ssize_t written = write(file, static_cast<const char*>(bytes.data) + done, bytes.size - done);
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) done += written;
  }
  return true;
}

std::string rank_name(uint32_t rank) { return "rank " + std::to_string(rank); }
}  // namespace

// One for each rank, in memory that all of them share.
struct Communicator::Seat {
  enum State : uint32_t { kEmpty, kTaken, kLeft };
  std::atomic<uint32_t> state, bell;
  int pid, card;
  bool has_port_range;
  char node[16], reason[480];
};

Message::Message(int file) {
  struct stat facts;
  length_ = fstat(file, &facts) == 0 ? facts.st_size : 0;
  memory_ = static_cast<char*>(mmap(nullptr, length_, PROT_READ, MAP_SHARED | MAP_POPULATE, file, 0));
  close(file);
  if (memory_ == MAP_FAILED) throw system_failure("map a message");
}

Message::~Message() { munmap(memory_, length_); }

Communicator::Communicator(const std::string& id, uint32_t size, uint32_t rank)
    : id(id), size(size), rank(rank) {
  for (Channel channel : {kCollective, kDirect}) sent_[channel] = received_[channel] = std::vector<uint64_t>(size);
  std::string roster = session_path("hccl-" + id);
  roster_ = open(roster.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (roster_ < 0 || ftruncate(roster_, size * sizeof(Seat)) || !hold_place(roster_, rank))
    throw system_failure("join a communicator as " + rank_name(rank));
  void* memory = mmap(nullptr, size * sizeof(Seat), PROT_READ | PROT_WRITE, MAP_SHARED, roster_, 0);
  if (memory == MAP_FAILED) throw system_failure("map a communicator");
  seats_ = static_cast<Seat*>(memory);
  try {
    join();
  } catch (const Failure& failure) {
    leave(failure.reason);
    throw;
  }
  unlink(roster.c_str());
  warn_of_shared_card();
}

void Communicator::join() {
  Seat& mine = seats_[rank];
  mine.pid = getpid();
  mine.card = physical_device();
  snprintf(mine.node, sizeof mine.node, "%s", variable("GROUP_RANK", variable("NODE_RANK", "")));
  mine.has_port_range = *variable("HCCL_NPU_SOCKET_PORT_RANGE", "");
  mine.state = Seat::kTaken;
  for (uint32_t peer = 0; peer < size; ++peer) ring(peer);
  for (uint32_t peer = 0; peer < size; ++peer)
    wait("HCCL_CONNECT_TIMEOUT", peer, "the new communicator", [&] { return seats_[peer].state != Seat::kEmpty; });
  // HCCL's manual demands this.
  for (uint32_t peer = 0; peer < size; ++peer)
    if (seats_[peer].has_port_range != mine.has_port_range)
      throw Failure{kBadParameter, "HCCL_NPU_SOCKET_PORT_RANGE must be set in all ranks or in none, but " +
                                       rank_name(rank) + " and " + rank_name(peer) + " differ"};
}

// Only a warning: launchers that stand for different machines cannot always be told apart.
void Communicator::warn_of_shared_card() const {
  static std::atomic<bool> warned{false};
  const Seat& mine = seats_[rank];
  for (uint32_t peer = 0; peer < rank; ++peer)
    if (mine.card >= 0 && seats_[peer].card == mine.card && !strcmp(seats_[peer].node, mine.node) &&
        !warned.exchange(true))
      fprintf(stderr, "npu-compat: ranks %u and %u share emulated card %d. On one machine, HCCL needs a card for each.\n",
              peer, rank, mine.card);
}

void Communicator::ring(uint32_t peer) {
  ++seats_[peer].bell;
  syscall(SYS_futex, &seats_[peer].bell, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

bool Communicator::is_gone(uint32_t peer) const {
  const Seat& seat = seats_[peer];
  if (seat.state != Seat::kTaken) return seat.state == Seat::kLeft;
  return seat.pid != getpid() && !held_by_another(roster_, peer);
}

void Communicator::leave(const std::string& reason) {
  Seat& mine = seats_[rank];
  if (mine.state == Seat::kLeft || mine.pid != getpid()) return;  // A fork does not speak for its parent.
  snprintf(mine.reason, sizeof mine.reason, "%s", reason.c_str());
  mine.state = Seat::kLeft;
  for (uint32_t peer = 0; peer < size; ++peer) ring(peer);
  close(roster_);
}

void Communicator::wait(const char* limit_variable, uint32_t peer, const std::string& what,
                        const std::function<bool()>& done) {
  Seat &mine = seats_[rank], &theirs = seats_[peer];
  std::chrono::seconds limit(atol(variable(limit_variable, kPatienceSeconds)));
  for (auto start = std::chrono::steady_clock::now();;) {
    // Looked at first: a rank may do its part and end straight afterwards.
    uint32_t bell = mine.bell;
    bool gone = is_gone(peer);
    int missed = theirs.state == Seat::kEmpty ? missed_rank(size) : -1;
    if (done()) return;
    if (mine.state == Seat::kLeft) throw Failure{kRemote, std::string("this rank has left: ") + mine.reason};
    if (missed >= 0) throw Failure{kRemote, rank_name(missed) + " of the job ended before it joined " + what};
    if (gone && theirs.state == Seat::kLeft)
      throw Failure{kRemote, rank_name(peer) + " left before " + what + ": " + theirs.reason};
    if (gone) throw Failure{kRemote, rank_name(peer) + " ended before " + what};
    if (limit.count() && std::chrono::steady_clock::now() - start > limit)
      throw Failure{kTimeout, rank_name(peer) + " did not reach " + what + " within " + std::to_string(limit.count()) +
                                  " s (" + limit_variable + ")"};
    timespec nap = {0, kLookAroundNanoseconds};
    syscall(SYS_futex, &mine.bell, FUTEX_WAIT, bell, &nap, nullptr, 0);
  }
}

std::string Communicator::path(Channel channel, uint32_t from, uint32_t to, uint64_t number) const {
  std::string result = session_path("hccl-" + id);
  for (uint64_t part : {uint64_t(channel), uint64_t(from), uint64_t(to), number}) result += "-" + std::to_string(part);
  return result;
}

void Communicator::send(Channel channel, const std::vector<uint32_t>& to, const std::string& label,
                        const std::vector<Bytes>& parts) {
  if (seats_[rank].state == Seat::kLeft) throw Failure{kRemote, std::string("this rank has left: ") + seats_[rank].reason};
  // Written once, then linked under a name for each receiver.
  struct Draft {
    std::string path;
    int file;
    ~Draft() {
      close(file);
      unlink(path.c_str());
    }
  } draft = {path(channel, rank, size, 0), -1};
  draft.file = open(draft.path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  char padded[Message::kLabelBytes] = {};
  label.copy(padded, sizeof padded - 1);
  bool whole = draft.file >= 0 && write_all(draft.file, {padded, sizeof padded});
  for (Bytes part : parts) whole = whole && write_all(draft.file, part);
  if (!whole) throw system_failure("write a message");
  for (uint32_t peer : to) {
    if (link(draft.path.c_str(), path(channel, rank, peer, sent_[channel][peer]++).c_str()))
      throw system_failure("post a message");
    ring(peer);
  }
}

std::unique_ptr<Message> Communicator::receive(Channel channel, uint32_t from, const std::string& label) {
  std::string source = path(channel, from, rank, received_[channel][from]++);
  int file = -1;
  wait("HCCL_EXEC_TIMEOUT", from, label, [&] {
    file = open(source.c_str(), O_RDONLY | O_CLOEXEC);
    if (file < 0 && errno != ENOENT) throw system_failure("read a message");
    return file >= 0;
  });
  unlink(source.c_str());
  auto message = std::make_unique<Message>(file);
  if (label != message->label())
    throw Failure{kBadParameter, "EI0005: the arguments are inconsistent between ranks: " + rank_name(rank) + " has " +
                                     label + ", " + rank_name(from) + " has " + message->label()};
  return message;
}

}  // namespace emulator
