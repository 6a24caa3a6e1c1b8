//===- TorchStore.cpp - A client of torchrun's store ----------------------===//

#include "TorchStore.h"

#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

namespace commfuse::run {
namespace {

enum class Query : uint8_t {
  Validate = 0,
  Set = 1,
  Get = 3,
  Add = 4,
  Wait = 6,
  Delete = 8
};

constexpr uint32_t kMagic = 0x3C85F7CE;
constexpr int64_t kMostValueBytes = 8 << 20;

template <typename T>
std::string encode(T value) {
  return {reinterpret_cast<const char *>(&value), sizeof(value)};
}

std::string encode(std::string_view text) {
  return encode(uint64_t{text.size()}).append(text);
}

} // namespace

TorchStore::TorchStore(const std::string &host, const std::string &port,
                       std::chrono::seconds patience) {
  addrinfo wanted{.ai_socktype = SOCK_STREAM}, *found = nullptr;
  if (int status = getaddrinfo(host.c_str(), port.c_str(), &wanted, &found))
    fail("cannot find torchrun's store at ", host, ":", port, ": ",
         gai_strerror(status));
  std::unique_ptr<addrinfo, void (*)(addrinfo *)> owner(found, freeaddrinfo);
  for (; found; found = found->ai_next) {
    connection = FileDescriptor(
        socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, /*protocol=*/0));
    timeval limit{.tv_sec = patience.count()};
    for (int direction : {SO_RCVTIMEO, SO_SNDTIMEO})
      setsockopt(connection.get(), SOL_SOCKET, direction, &limit,
                 sizeof(limit));
    if (connect(connection.get(), found->ai_addr, found->ai_addrlen) == 0)
      break;
  }
  if (!found)
    failWithErrno("cannot reach torchrun's store at ", host, ":", port);
  int on = 1;
  setsockopt(connection.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  send(encode(Query::Validate) + encode(kMagic));
}

void TorchStore::send(std::string_view message) const {
  while (!message.empty()) {
    ssize_t sent =
        ::send(connection.get(), message.data(), message.size(), MSG_NOSIGNAL);
    if (sent >= 0)
      message.remove_prefix(sent);
    else if (errno != EINTR)
      failWithErrno("cannot write to torchrun's store");
  }
}

bool TorchStore::tryReceive(void *to, size_t bytes) const {
  for (size_t done = 0; done < bytes;) {
    ssize_t count =
        recv(connection.get(), static_cast<char *>(to) + done, bytes - done, 0);
    if (count > 0)
      done += count;
    else if (count == 0)
      fail("torchrun's store has closed the connection");
    else if (errno == EAGAIN)
      return false;
    else if (errno != EINTR)
      failWithErrno("cannot read from torchrun's store");
  }
  return true;
}

void TorchStore::receive(void *to, size_t bytes) const {
  if (!tryReceive(to, bytes))
    fail("torchrun's store does not answer");
}

int64_t TorchStore::receiveNumber() const {
  int64_t number = 0;
  receive(&number, sizeof(number));
  return number;
}

void TorchStore::set(std::string_view key, std::string_view value) {
  send(encode(Query::Set) + encode(key) + encode(value));
}

std::optional<std::string> TorchStore::get(std::string_view key) {
  send(encode(Query::Wait) + encode(uint64_t{1}) + encode(key));
  if (char ended = 0; !tryReceive(&ended, sizeof(ended)))
    return std::nullopt;
  send(encode(Query::Get) + encode(key));
  int64_t bytes = receiveNumber();
  if (bytes < 0 || bytes > kMostValueBytes)
    fail("torchrun's store speaks an unknown protocol");
  std::string value(bytes, '\0');
  receive(value.data(), bytes);
  return value;
}

int64_t TorchStore::increment(std::string_view key) {
  send(encode(Query::Add) + encode(key) + encode(int64_t{1}));
  return receiveNumber();
}

void TorchStore::erase(std::string_view key) {
  send(encode(Query::Delete) + encode(key));
  receiveNumber();
}

} // namespace commfuse::run
