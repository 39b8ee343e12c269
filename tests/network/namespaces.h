/* Machines that are network namespaces, with switches between them that reach nothing else. Each
 * machine has eth0 and eth1 with IPv4 addresses, and eth2 with an IPv6 one. */
#ifndef TESTS_NETWORK_NAMESPACES_H
#define TESTS_NETWORK_NAMESPACES_H

#include "support/job.h"

/* The first machine's addresses on eth0 and eth2. */
#define NAMESPACES_FIRST_V4 "192.0.2.1"
#define NAMESPACES_FIRST_V6 "2001:db8::1"

/* Builds machines 'a' to `last`, or skips the test if that is not permitted. */
void namespaces_create(char last);
/* Inside a rank, before it has threads. */
void namespaces_enter(char machine);
/* Moves eth1's address to a bridge, br0, as on a host of virtual machines. */
void namespaces_bridge(char machine);
/* Gives eth2 an IPv4 address too, the same on every machine. */
void namespaces_add_useless_ipv4(char machine);
/* Unplugs the machine's eth0 at the switch, so that its packets vanish. */
void namespaces_cut(char machine);
void namespaces_heal(char machine);
/* By this machine. */
uint64_t namespaces_bytes_sent(const char *interface);

/* ---- Without those machines. These skip the test if they are not permitted. ---- */

/* What this process mounts from now on, only it and its children see. */
void namespaces_own_mounts(void);
/* Gives this process a sysfs with the adapters mlx5_0, whose port is down, and mlx5_1, and an empty
 * /dev/infiniband, as in a pod. */
void namespaces_pretend_rdma(void);
/* Adds the adapter's device file. */
void namespaces_grant_rdma(int adapter);

#endif
