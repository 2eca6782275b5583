// A libcuda.so.1 that accepts any code and runs none. cuDNN will not finish a plan without a driver to load it into.

#define EXPORTED extern "C" __attribute__((visibility("default"))) int
#define ACCEPTS(name)                                                                                                  \
  EXPORTED name() { return 0; }
#define MAKES(name)                                                                                                    \
  EXPORTED name(void** handle) { return *handle = static_cast<void*>(handle), 0; }

EXPORTED cuDriverGetVersion(int* version) { return *version = 13000, 0; }
EXPORTED cuKernelGetAttribute(int* value) { return *value = 0, 0; }
EXPORTED cuGetErrorString(int /*error*/, const char** text) { return *text = "", 0; }
MAKES(cuLibraryLoadData)
MAKES(cuLibraryLoadFromFile)
MAKES(cuLibraryGetKernel)
MAKES(cuModuleLoadData)
MAKES(cuModuleLoadDataEx)
MAKES(cuModuleGetFunction)
ACCEPTS(cuCtxGetCurrent)
ACCEPTS(cuCtxGetLimit)
ACCEPTS(cuCtxPopCurrent)
ACCEPTS(cuCtxPushCurrent)
ACCEPTS(cuDeviceGet)
ACCEPTS(cuDeviceGetCount)
ACCEPTS(cuGetErrorName)
ACCEPTS(cuKernelSetAttribute)
ACCEPTS(cuLaunchCooperativeKernel)
ACCEPTS(cuLaunchKernel)
ACCEPTS(cuLaunchKernelEx)
ACCEPTS(cuLibraryUnload)
ACCEPTS(cuLinkAddData)
ACCEPTS(cuLinkComplete)
ACCEPTS(cuLinkCreate)
ACCEPTS(cuLinkDestroy)
ACCEPTS(cuOccupancyMaxPotentialClusterSize)
ACCEPTS(cuStreamGetCtx)
