#pragma once

// Hand-written kernels, each as PTX and as a tile program. The fake driver knows them by name.

#include <string>
#include <vector>

namespace ingot::test {

/// combine(out, a, b, scale, pitch), on int32, with one block for each element of a [rows, columns] matrix:
/// out[row * pitch + column] = a[i] * scale + b[i], where i = row * columns + column. The grid is {columns, rows}.
/// `early` waits for its predecessor by itself, and `shared` passes the value through that much shared memory.
std::string combine_ptx(bool early = false, int shared = 0);
std::string combine_tile();

/// store(out, value) writes its scalar, whose type is "u64", "f32", "f16" or "bf16".
std::string store_ptx(const std::string& type);
std::string store_tile(const std::string& type);

/// fetch(map, out) copies the first 4 x 4 box of an int32 tensor map. Only for sm_90 and later.
std::string fetch_ptx();

/// refuse(values, count, report) writes the code 7 and the first negative value to `report`, unless that is null.
std::string refuse_ptx();
/// geometry(out) may start early. It writes its bytes of dynamic shared memory to out[6].
std::string geometry_ptx();

/// Just enough of an AMD code object: the metadata of one kernel, and then its PTX, which the fake HIP runtime runs.
std::string code_object(const std::string& name, const std::vector<int>& parameter_sizes, const std::string& ptx,
                        int wave_size = 64);

} // namespace ingot::test
