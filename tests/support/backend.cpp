#include "tests/support/backend.hpp"

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <list>
#include <mutex>
#include <new>
#include <stdexcept>
#include <string>
#include <thread>

namespace muon::test {
namespace {

constexpr std::align_val_t kAlignment{256};

}  // namespace

void check(muon_status status) {
  if (status == MUON_OK) return;
  throw std::runtime_error(std::string(muon_status_name(status)) + ": " + muon_last_error());
}

void run_on_threads(int num_ranks, const std::function<Handle<muon_mesh>(int rank)>& create,
                    const RankBody& body) {
  std::mutex mutex;
  std::vector<muon_mesh*> running(num_ranks);
  std::string failure;
  const auto run_rank = [&](int rank) {
    Handle<muon_mesh> mesh;
    try {
      mesh = create(rank);
      {
        const std::lock_guard lock(mutex);
        running[rank] = mesh.get();
      }
      body(mesh.get());
    } catch (const std::exception& error) {
      const std::lock_guard lock(mutex);
      failure += "\nrank " + std::to_string(rank) + ": " + error.what();
      for (muon_mesh* other : running) {
        if (other != nullptr) muon_mesh_abort(other);
      }
    }
    const std::lock_guard lock(mutex);
    running[rank] = nullptr;
  };
  std::vector<std::thread> threads;
  threads.reserve(num_ranks);
  for (int rank = 0; rank < num_ranks; ++rank) threads.emplace_back(run_rank, rank);
  for (std::thread& thread : threads) thread.join();
  if (!failure.empty()) throw std::runtime_error(failure);
}

void Backend::run(muon_mesh_desc desc, int num_ranks, const RankBody& body) {
  std::vector<muon_mesh*> meshes(num_ranks);
  check(muon_mesh_create_threads(&desc, meshes.data(), num_ranks));
  run_on_threads(num_ranks, [&](int rank) { return Handle<muon_mesh>(meshes[rank]); }, body);
}

void* Backend::allocate(size_t bytes) { return operator new(bytes, kAlignment); }

void Backend::release(void* memory) { operator delete(memory, kAlignment); }

void Backend::upload(void* target, const void* source, size_t bytes) {
  std::memcpy(target, source, bytes);
}

void Backend::download(void* target, const void* source, size_t bytes) {
  std::memcpy(target, source, bytes);
}

// Buffered point-to-point messages between threads.
class CountingBackend::Network {
 public:
  // The `user` of one rank's callbacks.
  struct Endpoint {
    std::shared_ptr<Network> network;
    int32_t rank = 0;
  };

  explicit Network(int num_ranks) : transfers_(num_ranks) {}

  static muon_callbacks callbacks_of(const std::shared_ptr<Network>& network, int rank) {
    auto callbacks = initial(muon_callbacks_init);
    callbacks.user = new Endpoint{network, rank};
    callbacks.exchange = [](void* user, const muon_exchange* exchange) {
      const auto* endpoint = static_cast<Endpoint*>(user);
      return endpoint->network->carry_out(endpoint->rank, *exchange);
    };
    callbacks.abort = [](void* user) { static_cast<Endpoint*>(user)->network->abort(); };
    callbacks.release = [](void* user) { delete static_cast<Endpoint*>(user); };
    return callbacks;
  }

  std::vector<Transfer> take(int rank) {
    const std::lock_guard lock(mutex_);
    return std::exchange(transfers_.at(rank), {});
  }

 private:
  struct Letter {
    Transfer transfer;
    int32_t tag = 0;
    std::string data;
  };

  static muon_status fail(const muon_exchange& exchange, muon_status status, const char* reason) {
    std::snprintf(exchange.error, exchange.error_capacity, "%s", reason);
    return status;
  }

  [[nodiscard]] bool follows_rules(int32_t rank, const muon_message* messages, int count) const {
    std::vector<char> used(transfers_.size());
    used[rank] = 1;
    for (int i = 0; i < count; ++i) {
      const muon_message& message = messages[i];
      if (message.bytes <= 0 || message.peer < 0 || message.peer >= std::ssize(used)) return false;
      if (std::exchange(used[message.peer], 1) != 0) return false;
    }
    return true;
  }

  muon_status carry_out(int32_t rank, const muon_exchange& exchange) {
    if (!follows_rules(rank, exchange.sends, exchange.num_sends) ||
        !follows_rules(rank, exchange.receives, exchange.num_receives)) {
      return fail(exchange, MUON_ERROR_TRANSPORT, "an empty message, or a wrong or repeated peer");
    }
    std::unique_lock lock(mutex_);
    for (int i = 0; i < exchange.num_sends; ++i) {
      const muon_message& send = exchange.sends[i];
      transfers_[rank].push_back({rank, send.peer, send.bytes});
      letters_.push_back({transfers_[rank].back(), exchange.tag,
                          std::string(static_cast<const char*>(send.data), send.bytes)});
    }
    changed_.notify_all();
    for (int i = 0; i < exchange.num_receives; ++i) {
      const muon_status status = receive(lock, rank, exchange, exchange.receives[i]);
      if (status != MUON_OK) return status;
    }
    return MUON_OK;
  }

  muon_status receive(std::unique_lock<std::mutex>& lock, int32_t rank,
                      const muon_exchange& exchange, const muon_message& message) {
    auto letter = letters_.end();
    const auto arrived = [&] {
      for (letter = letters_.begin(); letter != letters_.end(); ++letter) {
        const Transfer& transfer = letter->transfer;
        if (transfer.from == message.peer && transfer.to == rank && letter->tag == exchange.tag) {
          return true;
        }
      }
      return aborted_;
    };
    if (!changed_.wait_for(lock, std::chrono::milliseconds(exchange.timeout_ms), arrived)) {
      return fail(exchange, MUON_ERROR_TIMEOUT, "no message came");
    }
    if (letter == letters_.end()) return fail(exchange, MUON_ERROR_TRANSPORT, "aborted");
    if (letter->transfer.bytes != message.bytes) {
      return fail(exchange, MUON_ERROR_TRANSPORT, "the two ends disagree about a message's size");
    }
    std::memcpy(message.data, letter->data.data(), message.bytes);
    transfers_[rank].push_back(letter->transfer);
    letters_.erase(letter);
    return MUON_OK;
  }

  void abort() {
    const std::lock_guard lock(mutex_);
    aborted_ = true;
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Letter> letters_;
  std::vector<std::vector<Transfer>> transfers_;
  bool aborted_ = false;
};

CountingBackend::CountingBackend() = default;

CountingBackend::~CountingBackend() = default;

void CountingBackend::run(muon_mesh_desc desc, int num_ranks, const RankBody& body) {
  network_ = std::make_shared<Network>(num_ranks);
  const auto create = [&](int rank) {
    const muon_callbacks callbacks = Network::callbacks_of(network_, rank);
    muon_mesh_desc own = desc;
    own.transport = MUON_TRANSPORT_CALLBACK;
    own.callbacks = &callbacks;
    own.rank = rank;
    muon_mesh* mesh = nullptr;
    check(muon_mesh_create(&own, &mesh));
    return Handle<muon_mesh>(mesh);
  };
  run_on_threads(num_ranks, create, body);
}

std::vector<CountingBackend::Transfer> CountingBackend::take_transfers(int rank) {
  return network_->take(rank);
}

}  // namespace muon::test
