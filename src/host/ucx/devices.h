/* Which of this machine's network devices UCX is to use. */
#ifndef MU_HOST_UCX_DEVICES_H
#define MU_HOST_UCX_DEVICES_H

#include "base/address.h"

enum { MU_DEVICES_CAPACITY = 2048 };

typedef struct mu_devices {
    char list[MU_DEVICES_CAPACITY]; /* as UCX_NET_DEVICES takes it */
    bool may_have_rdma;
    bool has_bridge;
    bool is_ipv6;
} mu_devices;

/* Those of UCX_NET_DEVICES if it is set. Else the interface that has `address` and, unless that is
 * loopback, every RDMA port. */
void mu_devices_choose(mu_devices *devices, const mu_address *address);
/* Adds ",mlx5_0:1" and the like for the RDMA ports that this process may open; returns how
 * many there are. */
size_t mu_text_add_rdma_ports(mu_text *text);
bool mu_machine_has_rdma(void);

#endif
