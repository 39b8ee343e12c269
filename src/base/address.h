/* An IPv4 or IPv6 address, with its port. */
#ifndef MU_BASE_ADDRESS_H
#define MU_BASE_ADDRESS_H

#include "base/text.h"

#include <netinet/in.h>
#include <stdbool.h>
#include <sys/socket.h>

typedef union mu_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} mu_address;

mu_address mu_address_loopback(void);
/* Digits alone, as in "10.0.0.1" or "fe80::1%eth0". The port is 0. */
bool mu_address_parse(const char *host, mu_address *address);
bool mu_address_is_loopback(const mu_address *address);
bool mu_address_is_wildcard(const mu_address *address);
socklen_t mu_address_length(const mu_address *address);
int mu_address_port(const mu_address *address);
void mu_address_set_port(mu_address *address, int port);
/* "127.0.0.1", "::1". */
void mu_text_add_host(mu_text *text, const mu_address *address);
/* "127.0.0.1:29500", "[::1]:29500". */
void mu_text_add_address(mu_text *text, const mu_address *address);

#endif
