#include <new>
#include <string>

#include "api/boundary.hpp"

namespace ingot::api {
namespace {

thread_local std::string last_message;

ingot_status status_of(Fault fault) {
  constexpr std::array kStatuses{INGOT_ERROR_PACKAGE,  INGOT_ERROR_INPUT,    INGOT_ERROR_DEVICE,
                                 INGOT_ERROR_ARGUMENT, INGOT_ERROR_INTERNAL, INGOT_ERROR_CHECK};
  return kStatuses[static_cast<std::size_t>(fault)];
}

ingot_status record(ingot_status status, const char* operation, const char* message) noexcept {
  try {
    last_message = operation != nullptr ? std::string(operation) + ": " + message : message;
  } catch (const std::bad_alloc&) {
    last_message = "out of memory"; // Short enough to need none.
  }
  return status;
}

} // namespace

ingot_status report(const char* operation) noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return record(status_of(error.fault()), operation, error.what());
  } catch (const std::bad_alloc&) {
    return record(INGOT_ERROR_DEVICE, operation, "out of host memory");
  } catch (const std::exception& error) {
    return record(INGOT_ERROR_INTERNAL, operation, error.what());
  } catch (...) {
    return record(INGOT_ERROR_INTERNAL, operation, "a callback threw an exception");
  }
}

} // namespace ingot::api

const char* ingot_last_error() { return ingot::api::last_message.c_str(); }

const char* ingot_version() { return INGOT_VERSION; }
