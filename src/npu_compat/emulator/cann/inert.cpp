// The rest of what torch_npu links to: calls with nothing to do here, and calls that are refused.
#include "common.h"

namespace {
constexpr int kFeatureNotSupported = 207000;
}

#define SUCCEEDS(name) \
  extern "C" long name() { return 0; }
#define REFUSES(name) \
  extern "C" long name() { return emulator::fail(kFeatureNotSupported, #name " is not emulated"); }

SUCCEEDS(aclInit) SUCCEEDS(aclFinalize) SUCCEEDS(aclAppLog) SUCCEEDS(aclrtResetDevice)
SUCCEEDS(aclrtGetLastError) SUCCEEDS(aclrtPeekAtLastError) SUCCEEDS(aclrtDeviceEnablePeerAccess)

// All work is done by the time its call returns.
SUCCEEDS(aclrtDestroyStream) SUCCEEDS(aclrtDestroyStreamForce) SUCCEEDS(aclrtResetEvent)

// Settings of kernels that never run.
SUCCEEDS(aclrtSetDeviceSatMode) SUCCEEDS(aclrtSetOpExecuteTimeOut) SUCCEEDS(aclrtSetOpExecuteTimeOutV2)
SUCCEEDS(aclrtSetOpWaitTimeout) SUCCEEDS(aclrtSetStreamFailureMode) SUCCEEDS(aclrtSetStreamOverflowSwitch)
SUCCEEDS(aclrtSetSysParamOpt) SUCCEEDS(aclrtCtxSetSysParamOpt) SUCCEEDS(aclSetCompileopt)
SUCCEEDS(aclrtSetStreamAttribute)

// The description of an operator, which aclopCompileAndExecute then refuses by name.
SUCCEEDS(aclCreateDataBuffer) SUCCEEDS(aclCreateTensorDesc) SUCCEEDS(aclDestroyDataBuffer) SUCCEEDS(aclDestroyTensorDesc)
SUCCEEDS(aclSetTensorDescName) SUCCEEDS(aclSetTensorFormat) SUCCEEDS(aclSetTensorPlaceMent) SUCCEEDS(aclSetTensorShape)
SUCCEEDS(aclopCreateAttr) SUCCEEDS(aclopDestroyAttr) SUCCEEDS(aclopSetAttrBool) SUCCEEDS(aclopSetAttrDataType)
SUCCEEDS(aclopSetAttrFloat) SUCCEEDS(aclopSetAttrInt) SUCCEEDS(aclopSetAttrListBool) SUCCEEDS(aclopSetAttrListFloat)
SUCCEEDS(aclopSetAttrListInt) SUCCEEDS(aclopSetAttrListListInt) SUCCEEDS(aclopSetAttrString)

SUCCEEDS(MsprofGetHashId) SUCCEEDS(MsprofRegisterCallback) SUCCEEDS(MsprofReportAdditionalInfo)
SUCCEEDS(MsprofReportApi) SUCCEEDS(MsprofReportCompactInfo) SUCCEEDS(MsprofSysCycleTime)

// torch_npu's profiler then records the host's events, and none of the card's.
SUCCEEDS(aclprofInit) SUCCEEDS(aclprofStart) SUCCEEDS(aclprofStop) SUCCEEDS(aclprofFinalize) SUCCEEDS(aclprofWarmup)
SUCCEEDS(aclprofSetConfig) SUCCEEDS(aclprofDestroyConfig) SUCCEEDS(aclprofMarkEx)
extern "C" const char* aclprofCreateConfig() { return "config"; }

REFUSES(aclGetTensorDescDimV2) REFUSES(aclGetTensorDescFormat) REFUSES(aclGetTensorDescNumDims)
REFUSES(aclGetTensorDescType) REFUSES(aclmdlFinalizeDump) REFUSES(aclmdlInitDump) REFUSES(aclmdlSetDump)
REFUSES(aclrtBinaryGetFunction) REFUSES(aclrtBinaryLoadFromData) REFUSES(aclrtGetFunctionAddr)
REFUSES(aclrtDeviceGetBareTgid) REFUSES(aclrtProcessReport) REFUSES(aclrtMemSetPidToShareableHandle)
REFUSES(rtDevBinaryRegister) REFUSES(rtFunctionRegister) REFUSES(rtGetC2cCtrlAddr) REFUSES(rtKernelLaunch)
REFUSES(HcclCommInitAll)
REFUSES(aclmdlRICaptureTaskGrpBegin) REFUSES(aclmdlRIDebugPrint) REFUSES(aclmdlRIDebugJsonPrint)
