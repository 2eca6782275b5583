#include "serve/refusal.hpp"

#include <new>

#include "batch/batcher.hpp"

namespace ingot::serve {

Refusal current_refusal() {
  try {
    throw;
  } catch (const Refusal& refusal) {
    return refusal;
  } catch (const batch::QueueFull& full) {
    return {429, full.what()};
  } catch (const Error& error) {
    return {error.fault() == Fault::input || error.fault() == Fault::check ? 400 : 500, error.what()};
  } catch (const std::bad_alloc&) {
    return {503, "the server is out of memory"};
  } catch (const std::exception& error) {
    return {500, error.what()};
  }
}

} // namespace ingot::serve
