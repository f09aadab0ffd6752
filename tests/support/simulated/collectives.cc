// Communicators between processes, over Unix sockets. As with NCCL, a send lasts until its receive is running, and an
// operation whose peer has gone never ends.
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <random>

#include "simulated.h"

struct C_CCLComm_st {
  size_t rank, size;
  std::vector<int> peers;
};

namespace simulated {
namespace {

constexpr size_t kIdBytes = 40;
using Bytes = std::vector<char>;

size_t width(C_DataType type) {
  static const size_t widths[] = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 2, 8, 16};
  return widths[type];
}

void move(int socket, void* data, size_t bytes, bool sends) {
  for (char *at = static_cast<char*>(data), *end = at + bytes; at < end;) {
    ssize_t moved = sends ? send(socket, at, end - at, MSG_NOSIGNAL) : recv(socket, at, end - at, 0);
    if (moved < 0 && errno == EINTR) continue;
    while (moved <= 0) pause();
    at += moved;
  }
}

// Both ends say what they have come for.
void greet(int socket, const std::string& own, const std::string& expected) {
  char mine[64] = {}, theirs[64];
  own.copy(mine, sizeof mine - 1);
  move(socket, mine, sizeof mine, true);
  move(socket, theirs, sizeof theirs, false);
  if (expected != theirs) fault(own + " meets " + theirs + " on another rank");
}

std::string described(const char* kind, size_t count, C_DataType type) {
  return std::string(kind) + "(" + std::to_string(count * width(type)) + " bytes)";
}

// Every rank's bytes.
std::vector<Bytes> gathered(C_CCLComm comm, const std::string& what, const void* device, size_t bytes) {
  std::vector<Bytes> parts(comm->size, Bytes(on_host(device), on_host(device) + bytes));
  for (size_t peer = 0; peer < comm->size; peer++) {
    if (peer == comm->rank) continue;
    greet(comm->peers[peer], what, what);
    for (bool sends : {comm->rank < peer, comm->rank > peer}) {
      move(comm->peers[peer], parts[sends ? comm->rank : peer].data(), bytes, sends);
    }
  }
  return parts;
}

template <class Stored, class Read, class Write>
void reduce_as(char* out, const std::vector<Bytes>& parts, size_t first, size_t count, C_CCLReduceOp op, Read read, Write write) {
  for (size_t index = 0; index < count; index++) {
    auto at = [&](size_t rank) { return read(reinterpret_cast<const Stored*>(parts[rank].data())[first + index]); };
    auto total = at(0);
    for (size_t rank = 1; rank < parts.size(); rank++) {
      auto term = at(rank);
      total = op == MAX ? std::max(total, term) : op == MIN ? std::min(total, term) : op == PRODUCT ? total * term : total + term;
    }
    reinterpret_cast<Stored*>(out)[index] = write(op == AVG ? total / parts.size() : total);
  }
}

void reduce(void* device, const std::vector<Bytes>& parts, size_t first, size_t count, C_DataType type, C_CCLReduceOp op) {
  auto as = [&](auto example) {
    using T = decltype(example);
    reduce_as<T>(on_host(device), parts, first, count, op, [](T x) { return x; }, [](T x) { return x; });
  };
  const bool is_bfloat16 = type == BFLOAT16;
  switch (type) {
    case FLOAT32: return as(float{});
    case FLOAT64: return as(double{});
    case INT32: return as(int32_t{});
    case INT64: return as(int64_t{});
    case INT8: return as(int8_t{});
    case BOOL:
    case UINT8: return as(uint8_t{});
    case FLOAT16:
    case BFLOAT16:
      return reduce_as<uint16_t>(on_host(device), parts, first, count, op, [=](uint16_t x) { return widened(x, is_bfloat16); },
                                 [=](float x) { return narrowed(x, is_bfloat16); });
    default: fault("a reduction is given a type that NCCL does not have");
  }
}

sockaddr_un address_of(const C_CCLRootId* id, size_t rank) {
  sockaddr_un address = {AF_UNIX, {}};
  snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s %zu", static_cast<char*>(id->data), rank);
  return address;
}

C_Status join(size_t size, C_CCLRootId* id, size_t rank, C_CCLComm* made) {
  C_CCLComm comm = *made = new C_CCLComm_st{rank, size, std::vector<int>(size)};
  sockaddr_un own = address_of(id, rank);
  int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (bind(listener, reinterpret_cast<sockaddr*>(&own), sizeof own) || listen(listener, size)) return C_FAILED;
  for (size_t peer = 0; peer < rank; peer++) {
    sockaddr_un theirs = address_of(id, peer);
    comm->peers[peer] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    while (connect(comm->peers[peer], reinterpret_cast<sockaddr*>(&theirs), sizeof theirs)) usleep(1000);
    move(comm->peers[peer], &rank, sizeof rank, true);
  }
  for (size_t left = size - rank - 1, peer; left; left--) {
    int connection = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    move(connection, &peer, sizeof peer, false);
    comm->peers[peer] = connection;
  }
  close(listener);
  return C_SUCCESS;
}

C_Status all_reduce(void* in, void* out, size_t count, C_DataType type, C_CCLReduceOp op, C_CCLComm comm, C_Stream stream) {
  const std::string what = described("all_reduce", count, type);
  const size_t bytes = count * width(type);
  enqueue(stream, what, {{in, bytes, false}, {out, bytes, true}}, true,
          [=] { reduce(out, gathered(comm, what, in, bytes), 0, count, type, op); });
  return C_SUCCESS;
}

C_Status reduce_scatter(void* in, void* out, size_t count, C_DataType type, C_CCLReduceOp op, C_CCLComm comm, C_Stream stream) {
  const std::string what = described("reduce_scatter", count, type);
  const size_t bytes = count * width(type);
  enqueue(stream, what, {{in, bytes * comm->size, false}, {out, bytes, true}}, true,
          [=] { reduce(out, gathered(comm, what, in, bytes * comm->size), comm->rank * count, count, type, op); });
  return C_SUCCESS;
}

C_Status all_gather(void* in, void* out, size_t count, C_DataType type, C_CCLComm comm, C_Stream stream) {
  const std::string what = described("all_gather", count, type);
  const size_t bytes = count * width(type);
  enqueue(stream, what, {{in, bytes, false}, {out, bytes * comm->size, true}}, true, [=] {
    char* at = on_host(out);
    for (auto& part : gathered(comm, what, in, bytes)) at = std::copy(part.begin(), part.end(), at);
  });
  return C_SUCCESS;
}

C_Status broadcast(void* buffer, size_t count, C_DataType type, size_t root, C_CCLComm comm, C_Stream stream) {
  const std::string what = described("broadcast", count, type);
  const size_t bytes = count * width(type);
  enqueue(stream, what, {{buffer, bytes, root != comm->rank}}, true,
          [=] { memcpy(on_host(buffer), gathered(comm, what, buffer, bytes)[root].data(), bytes); });
  return C_SUCCESS;
}

C_Status all_to_all(const void** given, const size_t* given_counts, const C_DataType* types, void** taken,
                    const size_t* taken_counts, const C_DataType*, size_t rank, size_t size, C_CCLComm comm, C_Stream stream) {
  std::vector<Access> parts;
  for (size_t peer = 0; peer < size; peer++) {
    parts.push_back({given[peer], given_counts[peer] * width(types[peer]), false});
    parts.push_back({taken[peer], taken_counts[peer] * width(types[peer]), true});
  }
  enqueue(stream, "all_to_all", parts, true, [=] {
    for (size_t peer = 0; peer < size; peer++) {
      const Access &out = parts[2 * peer], &in = parts[2 * peer + 1];
      if (peer == rank) {
        memcpy(on_host(in.device), on_host(out.device), out.bytes);
        continue;
      }
      greet(comm->peers[peer], described("all_to_all", out.bytes, UINT8), described("all_to_all", in.bytes, UINT8));
      for (bool sends : {rank < peer, rank > peer}) {
        move(comm->peers[peer], on_host((sends ? out : in).device), (sends ? out : in).bytes, sends);
      }
    }
  });
  return C_SUCCESS;
}

template <bool sends>
C_Status transfer(void* buffer, size_t count, C_DataType type, size_t peer, C_CCLComm comm, C_Stream stream) {
  const std::string what = described(sends ? "send" : "recv", count, type);
  const size_t bytes = count * width(type);
  enqueue(stream, what, {{buffer, bytes, !sends}}, false, [=] {
    greet(comm->peers[peer], what, described(sends ? "recv" : "send", count, type));
    move(comm->peers[peer], on_host(buffer), bytes, sends);
  });
  return C_SUCCESS;
}

}  // namespace

void add_collectives(C_DeviceInterface* hooks) {
  hooks->xccl_get_unique_id_size = [](size_t* bytes) {
    *bytes = kIdBytes;
    return C_SUCCESS;
  };
  hooks->xccl_get_unique_id = [](C_CCLRootId* id) {
    snprintf(static_cast<char*>(id->data), id->sz, "simulated %d %u", getpid(), std::random_device()());
    return C_SUCCESS;
  };
  hooks->xccl_comm_init_rank = join;
  hooks->xccl_destroy_comm = [](C_CCLComm) { return C_SUCCESS; };  // its threads may still be at work
  hooks->xccl_group_start = hooks->xccl_group_end = [] { return C_SUCCESS; };
  hooks->xccl_all_reduce = all_reduce;
  hooks->xccl_reduce_scatter = reduce_scatter;
  hooks->xccl_all_gather = all_gather;
  hooks->xccl_broadcast = broadcast;
  hooks->xccl_all_to_all = all_to_all;
  hooks->xccl_send = transfer<true>;
  hooks->xccl_recv = transfer<false>;
}

}  // namespace simulated
