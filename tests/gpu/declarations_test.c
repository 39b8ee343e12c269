/* muster's declarations of CUDA and NCCL against the real headers. */
#include "gpu/cuda.h"
#include "gpu/nccl.h"
#include "support/test.h"

#if __has_include(<cuda.h>) && __has_include(<nccl.h>)
#include <cuda.h>
#include <nccl.h>
#endif

#if defined(NCCL_VERSION_CODE) && NCCL_VERSION_CODE >= 22600

TEST(cudas_constants_agree) {
    CHECK(MU_STREAM_PER_THREAD == (mu_stream *)CU_STREAM_PER_THREAD);
    CHECK_EQ(MU_UUID_SIZE, sizeof(CUuuid));
    CHECK_EQ(MU_CUDA_INVALID_VALUE, CUDA_ERROR_INVALID_VALUE);
    CHECK_EQ(MU_CUDA_ALREADY_MAPPED, CUDA_ERROR_ALREADY_MAPPED);
    CHECK_EQ(MU_CUDA_NOT_READY, CUDA_ERROR_NOT_READY);
    CHECK_EQ(MU_CUDA_STREAM_NON_BLOCKING, CU_STREAM_NON_BLOCKING);
    CHECK_EQ(MU_CUDA_EVENT_DISABLE_TIMING, CU_EVENT_DISABLE_TIMING);
    CHECK_EQ(MU_CUDA_HOST_PORTABLE_AND_MAPPED,
             CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
    CHECK_EQ(MU_CUDA_HOST_PORTABLE_AND_MAPPED,
             CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    CHECK_EQ(MU_CUDA_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    CHECK_EQ(MU_CUDA_SM_COUNT, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    CHECK_EQ(MU_CUDA_CAPTURE_NONE, CU_STREAM_CAPTURE_STATUS_NONE);
    CHECK_EQ(MU_CUDA_CAPTURE_ACTIVE, CU_STREAM_CAPTURE_STATUS_ACTIVE);
    CHECK_EQ(MU_CUDA_CAPTURE_MODE_RELAXED, CU_STREAM_CAPTURE_MODE_RELAXED);
    CHECK_EQ(MU_CUDA_USER_OBJECT_NO_DESTRUCTOR_SYNC, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    CHECK_EQ(MU_CUDA_USER_OBJECT_MOVE, CU_GRAPH_USER_OBJECT_MOVE);
    CHECK_EQ(MU_CUDA_IPC_LAZY_PEER_ACCESS, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    CHECK_EQ(MU_CUDA_WAIT_AT_LEAST, CU_STREAM_WAIT_VALUE_GEQ);
    CHECK_EQ(MU_CUDA_LIMIT_STACK_SIZE, CU_LIMIT_STACK_SIZE);
    CHECK_EQ(MU_CUDA_POINTER_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
    CHECK_EQ(MU_CUDA_MEMORY_ON_DEVICE, CU_MEMORYTYPE_DEVICE);
    CHECK_EQ(MU_CUDA_POINTER_IS_MANAGED, CU_POINTER_ATTRIBUTE_IS_MANAGED);
    CHECK_EQ(MU_CUDA_POINTER_BUFFER_ID, CU_POINTER_ATTRIBUTE_BUFFER_ID);
    CHECK_EQ(MU_CUDA_POINTER_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
    CHECK_EQ(MU_CUDA_POINTER_IS_IPC_CAPABLE, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE);
    CHECK_EQ(MU_CUDA_POINTER_RANGE_START, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR);
    CHECK_EQ(MU_CUDA_POINTER_RANGE_SIZE, CU_POINTER_ATTRIBUTE_RANGE_SIZE);
}

TEST(cudas_declarations_for_virtual_memory_agree) {
    CHECK_EQ(MU_CUDA_POINTER_HANDLE_TYPES, CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES);
    CHECK_EQ(MU_CUDA_HANDLE_IS_DESCRIPTOR, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    CHECK_EQ(MU_CUDA_LOCATION_IS_DEVICE, CU_MEM_LOCATION_TYPE_DEVICE);
    CHECK_EQ(MU_CUDA_MAY_READ, CU_MEM_ACCESS_FLAGS_PROT_READ);
    CHECK_EQ(sizeof(mu_cuda_access), sizeof(CUmemAccessDesc));
    CHECK_EQ(offsetof(mu_cuda_access, rights), offsetof(CUmemAccessDesc, flags));
}

TEST(nccls_constants_agree) {
    const int pairs[][2] = {{MU_NCCL_CUDA_FAILED, ncclUnhandledCudaError},
                            {MU_NCCL_SYSTEM_ERROR, ncclSystemError},
                            {MU_NCCL_REMOTE_ERROR, ncclRemoteError},
                            {MU_NCCL_IN_PROGRESS, ncclInProgress},
                            {MU_NCCL_NO_COLOR, NCCL_SPLIT_NOCOLOR},
                            {MU_NCCL_SCALAR_ON_DEVICE, ncclScalarDevice},
                            {MU_NCCL_SCALAR_ON_HOST, ncclScalarHostImmediate},
                            {MU_NCCL_SUM, ncclSum},
                            {MU_NCCL_PROD, ncclProd},
                            {MU_NCCL_MAX, ncclMax},
                            {MU_NCCL_MIN, ncclMin},
                            {MU_NCCL_AVG, ncclAvg},
                            {MU_NCCL_I8, ncclInt8},
                            {MU_NCCL_U8, ncclUint8},
                            {MU_NCCL_I32, ncclInt32},
                            {MU_NCCL_U32, ncclUint32},
                            {MU_NCCL_I64, ncclInt64},
                            {MU_NCCL_U64, ncclUint64},
                            {MU_NCCL_F16, ncclFloat16},
                            {MU_NCCL_F32, ncclFloat32},
                            {MU_NCCL_F64, ncclFloat64},
                            {MU_NCCL_BF16, ncclBfloat16},
                            {MU_NCCL_F8E4M3, ncclFloat8e4m3},
                            {MU_NCCL_F8E5M2, ncclFloat8e5m2}};
    for (size_t i = 0; i < MU_LENGTH(pairs); i++)
        CHECK_EQ(pairs[i][0], pairs[i][1]);
}

#define CHECK_FIELD(ours, theirs) \
    CHECK_EQ(offsetof(mu_nccl_config, ours), offsetof(ncclConfig_t, theirs))

TEST(nccls_structs_agree) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    CHECK_EQ(MU_NCCL_CONFIG_MAGIC, config.magic);
    CHECK_EQ(sizeof(mu_nccl_id), sizeof(ncclUniqueId));
    CHECK_FIELD(version, version);
    CHECK_FIELD(blocking, blocking);
    CHECK_FIELD(cga_cluster_size, cgaClusterSize);
    CHECK_FIELD(min_ctas, minCTAs);
    CHECK_FIELD(max_ctas, maxCTAs);
    CHECK_FIELD(net_name, netName);
    CHECK_FIELD(split_share, splitShare);
    CHECK_FIELD(traffic_class, trafficClass);
#if NCCL_VERSION_CODE >= 23203
    CHECK_FIELD(comm_name, commName);
    CHECK_FIELD(nvls_host_mode, nvlsHostMode);
    CHECK_EQ(MU_NCCL_NO_MULTICAST, ncclNvlsHostModeDisable);
#endif
}

#if NCCL_VERSION_CODE >= 22907
TEST(nccls_constants_for_suspending_agree) {
    CHECK_EQ(MU_NCCL_SUSPEND_MEMORY, NCCL_SUSPEND_MEM);
    CHECK_EQ(MU_NCCL_SUSPENDABLE_BYTES, ncclStatGpuMemSuspend);
    CHECK_EQ(MU_NCCL_TOTAL_BYTES, ncclStatGpuMemTotal);
}
#endif

#if NCCL_VERSION_CODE >= 23100
#define CHECK_CALL_FIELD(ours, theirs) \
    CHECK_EQ(offsetof(mu_nccl_call_config, ours), offsetof(ncclCollConfig_t, theirs))

TEST(nccls_struct_for_one_call_agrees) {
    CHECK_CALL_FIELD(min_ctas, minCTAs);
    CHECK_CALL_FIELD(cga_cluster_size, cgaClusterSize);
    CHECK_CALL_FIELD(algorithms, algSelection);
    CHECK_CALL_FIELD(insists_on_algorithms, forceAlgSelection);
    CHECK_CALL_FIELD(cta_policy, CTAPolicy);
    CHECK_CALL_FIELD(profiler_tag, userProfilerTag);
}
#endif
#else
TEST(declarations_agree) {
    test_skip("the headers of CUDA and of NCCL 2.26 or later are not installed");
}
#endif
