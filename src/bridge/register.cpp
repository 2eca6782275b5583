// The functions of ingot_torch.h.

#include <ingot/ingot_torch.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <mutex>
#include <tuple>

#include "api/structs.hpp"
#include "base/fork.hpp"
#include "bridge/op.hpp"

namespace ingot::bridge {
namespace {

thread_local std::string last_error;

const char* serve(void* op, const ingot_host_call* call) noexcept {
  thread_local std::string message;
  try {
    static_cast<const Op*>(op)->call(*call);
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

/// Of text such as "2.11.0+cu130".
std::uint64_t parse_version(const std::string& text, std::uint64_t otherwise) {
  std::uint8_t major = 0;
  std::uint8_t minor = 0;
  const char* end = text.data() + text.size();
  const auto [dot, error] = std::from_chars(text.data(), end, major);
  if (error != std::errc() || dot == end || std::from_chars(dot + 1, end, minor).ec != std::errc()) {
    return otherwise;
  }
  return abi_version(major, minor);
}

/// Ops last as long as libtorch does, so that no model has to own one. Models share them.
Op& op_for(const Torch& torch, const std::string& schema, std::uint64_t version) {
  const std::scoped_lock lock(process_mutex);
  static auto& ops = *new std::map<std::tuple<const Torch*, std::string, std::uint64_t>, Op>;
  return ops.try_emplace({&torch, schema, version}, torch, parse_schema(schema), version).first->second;
}

/// Throws unless the caller names every op. It goes by the schemas, since they say what libtorch would call.
void check_named(const ingot_model_info& info, std::span<const char* const> named) {
  std::string unnamed;
  for (const char* text : std::span(info.host_schemas, info.host_function_count)) {
    const std::string_view op = std::string_view(text).substr(0, std::string_view(text).find('('));
    const std::string_view name = op.substr(0, op.find('.'));
    const std::string full = concat(op, op == name ? ".default" : "");
    // Registering refuses a function that has no schema.
    if (!op.empty() && std::ranges::none_of(named, [&](const char* given) {
          return &api::required(given, "ops[i]") == name || given == full;
        })) {
      unnamed += concat(unnamed.empty() ? "" : ",", full);
    }
  }
  if (!unnamed.empty()) {
    fail(Fault::argument, "the package calls host ops that were not named. If you trust it to call them, add them to ",
         "the command's --host-ops, or to `ops` in ingot_torch_options: ", unnamed);
  }
}

void register_all(ingot_model* model, const ingot_torch_options& options) {
  ingot_model_info info{sizeof(info)};
  if (ingot_model_describe(model, &info) != INGOT_OK) {
    fail(Fault::argument, ingot_last_error());
  }
  if (info.host_function_count == 0) {
    return;
  }
  check_named(info, api::required(options.ops, options.op_count, "ops"));
  const Torch& torch = Torch::open(options.libtorch != nullptr ? options.libtorch : "libtorch.so");
  if (info.device.type != INGOT_DEVICE_CPU) {
    torch.need_cuda();
  }
  for (const char* path : api::required(options.extensions, options.extension_count, "extensions")) {
    Torch::open_extension(&api::required(path, "extensions[i]"));
  }

  const std::uint64_t version = parse_version(info.torch_version, torch.version());
  std::string refused;
  for (std::size_t i = 0; i < info.host_function_count; ++i) {
    try {
      Op& op = op_for(torch, info.host_schemas[i], version);
      if (ingot_model_register(model, info.host_functions[i], serve, &op) != INGOT_OK) {
        fail(Fault::internal, ingot_last_error());
      }
    } catch (const Error& error) {
      refused += concat(refused.empty() ? "" : "; ", info.host_functions[i], ": ", error.what());
    }
  }
  if (!refused.empty()) {
    fail(Fault::package, "libtorch can't serve ", refused);
  }
}

} // namespace
} // namespace ingot::bridge

ingot_status ingot_torch_register(ingot_model* model, const ingot_torch_options* options) {
  using namespace ingot;
  try {
    bridge::register_all(model, api::read_options(options));
    return INGOT_OK;
  } catch (const Error& error) {
    bridge::last_error = error.what();
    // The statuses after INGOT_OK are in the order of Fault.
    return static_cast<ingot_status>(static_cast<int>(error.fault()) + 1);
  } catch (const std::exception& error) {
    bridge::last_error = error.what();
    return INGOT_ERROR_INTERNAL;
  }
}

const char* ingot_torch_last_error(void) { return ingot::bridge::last_error.c_str(); }
