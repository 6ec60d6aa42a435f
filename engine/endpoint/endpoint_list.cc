#include "engine/endpoint/endpoint_list.h"

#include <pthread.h>

#include <mutex>
#include <vector>

namespace crossdock {
namespace {

struct EndpointList {
  std::mutex mutex;  ///< No engine thread takes it, and it comes before every lock of the lock order.
  std::vector<const Endpoint*> endpoints;
};

// The list is never destroyed, because an endpoint may be closed at exit. A forked child starts with an empty one.
EndpointList& endpoint_list() {
  static EndpointList* list = [] {
    pthread_atfork(nullptr, nullptr, [] { list = new EndpointList; });
    return new EndpointList;
  }();
  return *list;
}

}  // namespace

void list_endpoint(const Endpoint& endpoint) {
  const std::scoped_lock lock(endpoint_list().mutex);
  endpoint_list().endpoints.push_back(&endpoint);
}

void unlist_endpoint(const Endpoint& endpoint) {
  const std::scoped_lock lock(endpoint_list().mutex);
  std::erase(endpoint_list().endpoints, &endpoint);
}

std::vector<Stats> all_stats() {
  const std::scoped_lock lock(endpoint_list().mutex);
  std::vector<Stats> all;
  for (const Endpoint* endpoint : endpoint_list().endpoints) {
    if (!endpoint->closed()) all.push_back(endpoint->stats());
  }
  return all;
}

}  // namespace crossdock
