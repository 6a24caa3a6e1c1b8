//===- Network.cpp - Messages over MPI, with bounded waits ----------------===//

#include "transports/mpi/Network.h"

#include "core/Interruption.h"
#include "core/Sizes.h"

namespace commfuse::runtime::mpi {
namespace {

/// No message has it.
constexpr int kProbeTag = 0;

int countWords(size_t bytes) {
  return alignUp(bytes, Network::kWordBytes) / Network::kWordBytes;
}

bool ask(int (*question)(int *)) {
  int answer = 0;
  return question(&answer) == kSuccess && answer != 0;
}

} // namespace

template <typename Post>
auto Network::post(std::string_view action, Post call) -> Request {
  std::scoped_lock lock(mutex);
  Request request{.isActive = true};
  check(call(&request.handle), action);
  if (activeRequests++ == 0)
    posted.notify_one();
  return request;
}

Network::Network(const Api &api, Handle original, Milliseconds patience)
    : api(api), patience(patience) {
  // MPI would end the process.
  if (!ask(api.initialized) || ask(api.finalized))
    fail("MPI is not initialised, or already finalised");
  Request duplicate = post("duplicate the communicator", [&](Handle *request) {
    return api.commIdup(original, comm.get(), request);
  });
  if (!await(duplicate, {}, patience)) {
    std::ignore = comm.release();
    fail("not every rank of the MPI communicator has come within ",
         patience.count(), " ms");
  }
  check(api.commSetErrhandler(*comm, api.errorsReturn), "return its errors");
  check(api.commRank(*comm, &ownRank), "tell the rank");
  check(api.commSize(*comm, &ranks), "count the ranks");
}

Network::~Network() {
  stopBackground();
  if (activeRequests != 0 || ask(api.finalized))
    return;
  for (Handle &group : groups)
    api.commFree(&group);
  api.commFree(comm.get());
}

void Network::check(int status, std::string_view action) const {
  if (status == kSuccess)
    return;
  char text[kMaxErrorBytes] = {};
  int length = 0;
  api.errorString(status, text, &length);
  fail("MPI cannot ", action, ": ", text);
}

auto Network::allocate(size_t bytes) -> Buffer {
  return {new Mapping(bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1),
          {this}};
}

auto Network::send(int peer, int tag, const std::byte *from, size_t bytes)
    -> Request {
  return post("send", [&](Handle *request) {
    return api.isend(from, countWords(bytes), api.uint64, peer, tag, *comm,
                     request);
  });
}

auto Network::receive(int peer, int tag, std::byte *to, size_t bytes)
    -> Request {
  return post("receive", [&](Handle *request) {
    return api.irecv(to, countWords(bytes), api.uint64, peer, tag, *comm,
                     request);
  });
}

Handle Network::split(int groupIndex, int index) {
  std::scoped_lock lock(mutex);
  Handle group = 0;
  check(api.commSplit(*comm, groupIndex, index, &group), "form a group");
  return groups.emplace_back(group);
}

auto Network::allToAllV(Handle group, const std::byte *from, const Slices &sent,
                        std::byte *to, const Slices &received) -> Request {
  return post("exchange tables", [&](Handle *request) {
    return api.ialltoallv(from, sent.counts.data(), sent.starts.data(),
                          api.uint64, to, received.counts.data(),
                          received.starts.data(), api.uint64, group, request);
  });
}

bool Network::await(Request &request, const Backoff &since,
                    Milliseconds timeout) {
  for (Backoff backoff; request.isActive; backoff.pause()) {
    // The last test comes after the deadline, in case this process was stopped.
    bool isLate = since.elapsed() > timeout;
    std::scoped_lock lock(mutex);
    int done = 0;
    check(api.test(&request.handle, &done, api.statusIgnore),
          "finish a message");
    if (done) {
      request.isActive = false;
      --activeRequests;
      break;
    }
    if (isLate)
      return false;
    Interruption::check();
  }
  return true;
}

void Network::gather(const void *own, void *all, size_t bytes, int readers) {
  bool reads = ownRank < readers;
  size_t stride = alignUp(bytes + 1, kWordBytes);
  if (size_t needed = stride * (reads ? 1 + ranks : 1);
      gathered->bytes().size() < needed)
    gathered = allocate(needed);
  auto placeOf = [&](int peer) {
    return gathered->data() + (peer == ownRank ? 0 : (1 + peer) * stride);
  };
  std::copy_n(static_cast<const std::byte *>(own), bytes, placeOf(ownRank));

  std::vector<std::pair<int, Request>> requests;
  for (int peer = 0; peer < ranks; ++peer) {
    if (peer != ownRank && reads)
      requests.emplace_back(peer,
                            receive(peer, kGatherTag, placeOf(peer), stride));
    if (peer != ownRank && peer < readers)
      requests.emplace_back(peer,
                            send(peer, kGatherTag, placeOf(ownRank), stride));
  }
  Backoff since;
  for (auto &[peer, request] : requests)
    if (!await(request, since, patience))
      fail("rank ", peer, " has not responded for ", patience.count(), " ms");
  for (int peer = 0; peer < ranks && reads; ++peer)
    std::copy_n(placeOf(peer), bytes,
                static_cast<std::byte *>(all) + peer * bytes);
}

void Network::progressInBackground() {
  int level = 0;
  if (!poller.joinable() && api.queryThread(&level) == kSuccess &&
      level >= kThreadSerialized)
    poller = std::jthread([this](const std::stop_token &stop) { poll(stop); });
}

void Network::stopBackground() { poller = {}; }

void Network::poll(const std::stop_token &stop) {
  // Short enough to keep a socket's buffer from running dry.
  constexpr std::chrono::microseconds kPause(100);
  for (; !stop.stop_requested(); std::this_thread::sleep_for(kPause)) {
    std::unique_lock lock(mutex);
    int found = 0;
    if (posted.wait(lock, stop, [&] { return activeRequests != 0; }))
      api.iprobe(ownRank, kProbeTag, *comm, &found, api.statusIgnore);
  }
}

} // namespace commfuse::runtime::mpi
