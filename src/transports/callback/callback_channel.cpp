// The host framework's own communication. Its one namespace of ranks and tags serves every
// subgroup.
#include "src/transports/callback/callback_channel.hpp"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "src/transports/common/host_channel.hpp"

namespace muon {
namespace {

constexpr uint64_t kNumTags = uint64_t{1} << 30U;

// The host's callbacks, which the channels of a mesh share.
class Host {
 public:
  explicit Host(const muon_callbacks& callbacks) noexcept : callbacks(callbacks) {}
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;
  ~Host() { notify(callbacks.release); }

  void notify(muon_notify_fn function) const noexcept {
    try {
      if (function != nullptr) function(callbacks.user);
    } catch (...) {  // NOLINT(bugprone-empty-catch): aborting and releasing have no way to fail.
    }
  }

  // Tags are hashes, so that members agree on them without a message. Two channels that draw the
  // same one would mix up their messages.
  void claim(int32_t tag) {
    const std::scoped_lock lock(mutex_);
    if (!tags_.insert(tag).second) {
      fail(MUON_ERROR_TRANSPORT, "two groups of ranks drew the same tag, ", tag,
           "; create the optimizer again, which draws new ones");
    }
  }

  void release(int32_t tag) {
    const std::scoped_lock lock(mutex_);
    tags_.erase(tag);
  }

  const muon_callbacks callbacks;

 private:
  std::mutex mutex_;
  std::set<int32_t> tags_;
};

// Cuts a list of messages into rounds. Round k holds each peer's k-th message, as it does at the
// peer's end, so every round can finish once the rounds before it have.
class Rounds {
 public:
  void start(std::span<const Message> messages, int32_t num_peers) {
    left_.assign(messages.begin(), messages.end());
    taken_.resize(num_peers);
  }

  [[nodiscard]] bool finished() const { return left_.empty(); }

  std::span<const muon_message> next(std::span<const int32_t> root_ranks) {
    round_.clear();
    for (const Message& message : left_) taken_[message.peer] = false;
    size_t kept = 0;
    for (const Message& message : left_) {
      if (taken_[message.peer]) {
        left_[kept++] = message;
      } else {
        taken_[message.peer] = true;
        round_.push_back(
            {sizeof(muon_message), root_ranks[message.peer], message.data, message.bytes});
      }
    }
    left_.resize(kept);
    return round_;
  }

  void add_peers_of_round(std::vector<int32_t>& peers, std::span<const int32_t> root_ranks) const {
    for (const muon_message& message : round_) {
      peers.push_back(std::ranges::find(root_ranks, message.peer) - root_ranks.begin());
    }
  }

 private:
  std::vector<Message> left_;
  std::vector<bool> taken_;
  std::vector<muon_message> round_;
};

class CallbackChannel final : public HostChannel {
 public:
  CallbackChannel(Membership group, std::shared_ptr<Host> host)
      : HostChannel(std::move(group)),
        host_(std::move(host)),
        tag_(static_cast<int32_t>(membership().id % kNumTags)) {
    host_->claim(tag_);
  }

  ~CallbackChannel() override { host_->release(tag_); }

 private:
  void transfer(std::span<const Message> sends, std::span<const Message> receives) override {
    sends_.start(sends, size());
    receives_.start(receives, size());
    while (!sends_.finished() || !receives_.finished()) run_round();
  }

  void run_round() {
    const auto sends = sends_.next(membership().root_ranks);
    const auto receives = receives_.next(membership().root_ranks);
    error_.front() = '\0';
    const muon_status status = call({.struct_size = sizeof(muon_exchange),
                                     .tag = tag_,
                                     .sends = sends.data(),
                                     .receives = receives.data(),
                                     .num_sends = count_of(sends),
                                     .num_receives = count_of(receives),
                                     .timeout_ms = membership().timeout.count(),
                                     .error = error_.data(),
                                     .error_capacity = std::ssize(error_)});
    if (status != MUON_OK) report(status);
  }

  muon_status call(const muon_exchange& exchange) {
    // Set before the check, so that an abort either is seen here or sees the call.
    calling_ = true;
    muon_status status = MUON_ERROR_TRANSPORT;
    try {
      check();
      status = host_->callbacks.exchange(host_->callbacks.user, &exchange);
    } catch (const std::exception& error) {
      set_error(error.what());
    } catch (...) {
      set_error("it threw an exception");
    }
    calling_ = false;
    return status;
  }

  void set_error(std::string_view text) {
    error_[text.copy(error_.data(), error_.size() - 1)] = '\0';
  }

  [[noreturn]] void report(muon_status status) {
    std::vector<int32_t> peers;
    sends_.add_peers_of_round(peers, membership().root_ranks);
    receives_.add_peers_of_round(peers, membership().root_ranks);
    error_.back() = '\0';
    const std::string_view said = error_.data();
    const std::string detail = said.empty() ? "" : concat(": ", said);
    if (status == MUON_ERROR_TIMEOUT) {
      time_out(concat("the exchange callback with ", name_ranks(peers), detail));
    }
    fail(MUON_ERROR_TRANSPORT, "the exchange callback failed with ", name_ranks(peers), detail);
  }

  std::shared_ptr<HostChannel> make_subgroup(Membership group,
                                             std::span<const int32_t> /*members*/) override {
    return std::make_shared<CallbackChannel>(std::move(group), host_);
  }

  // The host's abort stops the whole mesh, so a subgroup asks for it only to free a running call.
  void on_close(const Error& reason) noexcept override {
    const bool is_root = membership().parent == nullptr;
    if (calling_ || (is_root && reason.status() == MUON_ERROR_ABORTED)) {
      host_->notify(host_->callbacks.abort);
    }
  }

  std::shared_ptr<Host> host_;
  int32_t tag_;
  std::atomic<bool> calling_ = false;
  Rounds sends_;
  Rounds receives_;
  std::array<char, 1024> error_{};
};

std::shared_ptr<Host> adopt(const muon_callbacks& callbacks) {
  try {
    return std::make_shared<Host>(callbacks);
  } catch (const std::bad_alloc&) {
    const Host released_at_once(callbacks);
    throw;
  }
}

}  // namespace

std::shared_ptr<Channel> open_callback_channel(const muon_callbacks& callbacks,
                                               const ChannelOptions& options) {
  std::shared_ptr<Host> host = adopt(callbacks);
  if (callbacks.exchange == nullptr) refuse("callbacks.exchange is NULL, but it is required");
  return std::make_shared<CallbackChannel>(
      HostChannel::Membership::of_root(options.rank, options.size, options.timeout),
      std::move(host));
}

}  // namespace muon
