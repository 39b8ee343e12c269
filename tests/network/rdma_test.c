/* Which RDMA ports UCX is given, on a pretended machine with two adapters. */
#include "host/ucx/devices.h"
#include "network/namespaces.h"

#include <string.h>

TEST(only_ports_whose_device_can_be_opened_count) {
    char storage[256];
    mu_text ports = MU_TEXT(storage);
    namespaces_pretend_rdma();
    CHECK(!mu_machine_has_rdma());
    namespaces_grant_rdma(1);
    CHECK_EQ(mu_text_add_rdma_ports(&ports), 1);
    CHECK(!strcmp(storage, ",mlx5_1:1"));
}
