#include "base/address.h"

#include <arpa/inet.h>
#include <net/if.h>
#include <stdio.h>
#include <string.h>

mu_address mu_address_loopback(void) {
    mu_address address = {.v6 = {0}};
    address.v4.sin_family = AF_INET;
    address.v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return address;
}

static bool is_v6(const mu_address *address) {
    return address->any.sa_family == AF_INET6;
}

bool mu_address_parse(const char *host, mu_address *address) {
    char digits[INET6_ADDRSTRLEN];
    size_t length = strcspn(host, "%");
    *address = (mu_address){.v6 = {.sin6_family = AF_INET}};
    if (inet_pton(AF_INET, host, &address->v4.sin_addr) == 1)
        return true;
    address->v6.sin6_family = AF_INET6;
    address->v6.sin6_scope_id = host[length] ? if_nametoindex(host + length + 1) : 0;
    snprintf(digits, sizeof digits, "%.*s", (int)length, host);
    return length < sizeof digits && inet_pton(AF_INET6, digits, &address->v6.sin6_addr) == 1;
}

bool mu_address_is_loopback(const mu_address *address) {
    if (is_v6(address))
        return IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
    return ntohl(address->v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

bool mu_address_is_wildcard(const mu_address *address) {
    return is_v6(address) ? IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr)
                          : address->v4.sin_addr.s_addr == htonl(INADDR_ANY);
}

socklen_t mu_address_length(const mu_address *address) {
    return is_v6(address) ? sizeof address->v6 : sizeof address->v4;
}

int mu_address_port(const mu_address *address) {
    return ntohs(is_v6(address) ? address->v6.sin6_port : address->v4.sin_port);
}

void mu_address_set_port(mu_address *address, int port) {
    *(is_v6(address) ? &address->v6.sin6_port : &address->v4.sin_port) = htons((uint16_t)port);
}

void mu_text_add_host(mu_text *text, const mu_address *address) {
    char host[INET6_ADDRSTRLEN] = "";
    if (is_v6(address))
        inet_ntop(AF_INET6, &address->v6.sin6_addr, host, sizeof host);
    else
        inet_ntop(AF_INET, &address->v4.sin_addr, host, sizeof host);
    mu_text_add(text, "%s", host);
}

void mu_text_add_address(mu_text *text, const mu_address *address) {
    mu_text_add(text, "%s", is_v6(address) ? "[" : "");
    mu_text_add_host(text, address);
    mu_text_add(text, "%s:%d", is_v6(address) ? "]" : "", mu_address_port(address));
}
