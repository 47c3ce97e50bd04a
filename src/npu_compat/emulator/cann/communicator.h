// Messages between the ranks of one HCCL communicator. A message is a file in the session's folder,
// so a send never waits for its receiver.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace emulator {

// HcclResult.
constexpr int kBadParameter = 1, kNotSupported = 5, kSystemCall = 8, kTimeout = 9, kRemote = 21;

struct Failure {
  int code;
  std::string reason;
};

struct Bytes {
  const void* data;
  uint64_t size;
};

// Collectives are matched in order, and so are sends, but apart from each other.
enum Channel { kCollective, kDirect };

// What a rank believes the operation to be, then its data.
class Message {
 public:
  static constexpr uint64_t kLabelBytes = 128;
  explicit Message(int file);
  Message(const Message&) = delete;
  ~Message();
  const char* label() const { return memory_; }
  const char* data() const { return memory_ + kLabelBytes; }
  uint64_t size() const { return length_ - kLabelBytes; }

 private:
  char* memory_;
  uint64_t length_;
};

class Communicator {
 public:
  // Returns when every rank has joined.
  Communicator(const std::string& id, uint32_t size, uint32_t rank);

  void send(Channel channel, const std::vector<uint32_t>& to, const std::string& label, const std::vector<Bytes>& parts);
  // Throws unless the message's label is the one given.
  std::unique_ptr<Message> receive(Channel channel, uint32_t from, const std::string& label);
  // After this, a rank that waits for this one fails with the reason.
  void leave(const std::string& reason);

  const std::string id;
  const uint32_t size, rank;

 private:
  struct Seat;
  void join();
  void warn_of_shared_card() const;
  void ring(uint32_t peer);
  bool is_gone(uint32_t peer) const;
  void wait(const char* limit_variable, uint32_t peer, const std::string& what, const std::function<bool()>& done);
  std::string path(Channel channel, uint32_t from, uint32_t to, uint64_t number) const;

  int roster_ = -1;
  Seat* seats_ = nullptr;
  std::vector<uint64_t> sent_[2], received_[2];
};

}  // namespace emulator
