/* Writes a release's fixtures into the current folder; record.sh builds it against that release. */
#include <muster.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void expect(muster_status wanted, muster_status status) {
    if (status != wanted) {
        fprintf(stderr, "%s: %s\n", muster_status_name(status), muster_last_error());
        exit(EXIT_FAILURE);
    }
}

static void write_keys(muster_store *store) {
    expect(MUSTER_OK, muster_store_set(store, "text", "first", 5));
    expect(MUSTER_OK, muster_store_set(store, "text", "second", 6));
    expect(MUSTER_OK, muster_store_set(store, "bytes", "\0\xff\n", 3));
    expect(MUSTER_OK, muster_store_add(store, "counter", 41, NULL));
    expect(MUSTER_OK, muster_store_set(store, "removed", "x", 1));
    expect(MUSTER_OK, muster_store_remove(store, "removed"));
}

static void end_in_a_mismatch(muster_group *group) {
    static float data[1024];
    int rank = muster_group_rank(group);
    expect(MUSTER_OK, muster_broadcast(group, data, 16, MUSTER_F32, 2, NULL));
    if (rank == 0)
        expect(MUSTER_OK, muster_send(group, data, 8, MUSTER_F32, 1, MUSTER_CALL(.tag = 7)));
    if (rank == 1)
        expect(MUSTER_OK, muster_recv(group, data, 8, MUSTER_F32, 0, MUSTER_CALL(.tag = 7)));
    expect(MUSTER_OK, muster_barrier(group, NULL));
    size_t count = rank == 1 ? 512 : 1024;
    expect(MUSTER_ERR_MISMATCH,
           muster_all_reduce(group, data, data, count, MUSTER_F32, MUSTER_SUM, NULL));
}

/* usage: record finished|killed */
int main(int argc, char **argv) {
    char folder[512], address[1024];
    if (argc != 2 || !getcwd(folder, sizeof folder))
        return EXIT_FAILURE;
    snprintf(address, sizeof address, "file://%s/%s.store", folder, argv[1]);
    muster_store *store = NULL;
    muster_group *group = NULL;
    expect(MUSTER_OK, muster_store_connect(address, 0, &store));
    expect(MUSTER_OK, muster_group_open(MUSTER_OPTIONS(.store = store, .name = "dp"), &group));
    if (muster_group_rank(group) == 0)
        write_keys(store);
    expect(MUSTER_OK, muster_barrier(group, NULL));
    if (strcmp(argv[1], "killed") == 0)
        raise(SIGKILL);
    end_in_a_mismatch(group);
    muster_group_close(group);
    muster_store_close(store);
    return EXIT_SUCCESS;
}
