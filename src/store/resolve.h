/* From names to socket addresses. */
#ifndef MU_STORE_RESOLVE_H
#define MU_STORE_RESOLVE_H

#include "base/socket.h"
#include "store/wait_limit.h"

enum { MU_MOST_ADDRESSES = 6 };

typedef struct mu_addresses {
    mu_address list[MU_MOST_ADDRESSES];
    int count;
    /* The name is this machine's and leads to loopback here, as in Debian's /etc/hosts. Other
     * machines know it by another address. */
    bool is_loopback_alias;
    bool listens_everywhere; /* when it is hosted; the list is then only for dialling */
} mu_addresses;

/* What every machine calls itself, and so no other can use: "localhost", "0.0.0.0" or "::". */
typedef enum mu_own_name { MU_NO_OWN_NAME, MU_LOCALHOST, MU_WILDCARD } mu_own_name;

mu_own_name mu_classify_name(const char *host);
/* 127.0.0.1 and ::1. */
mu_addresses mu_loopback_addresses(void);

/* Numbers and "localhost" cause no look-up. MUSTER_PENDING, with the reason as the last error,
 * means that the name does not resolve at present. */
muster_status mu_resolve(const char *host, mu_wait_limit limit, mu_addresses *addresses);

/* The address of the interface with this name, or with an empty name that of the first one that
 * leads off the machine, or loopback if none does. `family` is preferred, not required. */
muster_status mu_interface_address(const char *name, int family, mu_address *address);

#endif
