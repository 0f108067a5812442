/* A stand-in for libnccl that appends each call to the file named by NCCL_CALLS.
 * It is compiled against NCCL's own header, so its signatures are the real ones. */
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>

#define COMMUNICATOR ((ncclComm_t)0x123456789abc)
#define RECORD(...) \
  do { \
    FILE *file = fopen(getenv("NCCL_CALLS"), "a"); \
    fprintf(file, __VA_ARGS__); \
    fclose(file); \
    return ncclSuccess; \
  } while (0)

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  for (int i = 0; i < NCCL_UNIQUE_ID_BYTES; i++) id->internal[i] = i;
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank) {
  for (int i = 0; i < NCCL_UNIQUE_ID_BYTES; i++)
    if (id.internal[i] != i) return ncclInvalidArgument;
  *comm = COMMUNICATOR;
  RECORD("join as rank %d of %d\n", rank, ranks);
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  if (comm != COMMUNICATOR || type != ncclFloat32 || op != ncclSum) return ncclInvalidArgument;
  RECORD("sum %zu float\n", count);
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  if (comm != COMMUNICATOR || type != ncclUint8 || from != to) return ncclInvalidArgument;
  RECORD("broadcast %zu bytes at %zu from rank %d\n", count, (size_t)from, root);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm != COMMUNICATOR) return ncclInvalidArgument;
  RECORD("abort\n");
}

const char *ncclGetErrorString(ncclResult_t result) { return "invalid argument"; }
const char *ncclGetLastError(ncclComm_t comm) { return ""; }
