#include "store/endpoint.h"

#include "base/address.h"
#include "base/error.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { LONGEST_HOST = 255 };

static bool is_host(const char *host) {
    for (const char *at = host; *at; at++) {
        if (!isalnum((unsigned char)*at) && !strchr(".-_:%", *at))
            return false;
    }
    /* A mistyped number is no name to look up. */
    bool is_numeric = strpbrk(host, ":%") || !host[strspn(host, "0123456789.")];
    return !is_numeric || mu_address_parse(host, &(mu_address){.v6 = {0}});
}

void mu_endpoint_set_port(mu_endpoint *endpoint, int port) {
    mu_text label = MU_TEXT(endpoint->label);
    mu_text_add(&label, strchr(endpoint->name, ':') ? "[%s]:%d" : "%s:%d", endpoint->name, port);
    endpoint->port = port;
}

muster_status mu_endpoint_tcp(const char *host, int port, const char *origin,
                              mu_endpoint *endpoint) {
    *endpoint = (mu_endpoint){.kind = MU_TCP_STORE};
    char *name = endpoint->name;
    size_t length = mu_text_trim(host, name, LONGEST_HOST + 1) ? strlen(name) : 0;
    if (length > 2 && name[0] == '[' && name[length - 1] == ']') {
        memmove(name, name + 1, length - 2);
        name[length - 2] = '\0';
    }
    if (!is_host(name))
        return mu_refuse_text(origin, "a host name or an IP address", host);
    mu_endpoint_set_port(endpoint, port);
    return MUSTER_OK;
}

void mu_endpoint_local(uint64_t job, mu_endpoint *endpoint) {
    *endpoint = (mu_endpoint){.kind = MU_LOCAL_STORE};
    snprintf(endpoint->name, sizeof endpoint->name, "muster-store-%u-%016" PRIx64, geteuid(), job);
    snprintf(endpoint->label, sizeof endpoint->label, "@%.64s", endpoint->name);
}

static muster_status parse_tcp(char *rest, const char *address, mu_endpoint *endpoint) {
    size_t length = strlen(rest);
    if (length > 0 && rest[length - 1] == '/')
        rest[length - 1] = '\0';
    char *colon = strrchr(rest, ':');
    int64_t port = 0;
    if (!colon || !mu_text_to_integer(colon + 1, 0, UINT16_MAX, &port))
        return mu_refuse_text("a store's address", "tcp://host:port with a port up to 65535",
                              address);
    *colon = '\0';
    if (strchr(rest, ':') && *rest != '[')
        return mu_refuse_text("a store's IPv6 address", "in brackets, as in tcp://[::1]:29500",
                              address);
    return mu_endpoint_tcp(rest, (int)port, "a store's host", endpoint);
}

static muster_status parse_file(const char *path, const char *address, mu_endpoint *endpoint) {
    if (*path != '/')
        return mu_refuse_text("a file store's address", "absolute, as in file:///path", address);
    *endpoint = (mu_endpoint){.kind = MU_FILE_STORE};
    snprintf(endpoint->name, sizeof endpoint->name, "%s", path);
    mu_text label = MU_TEXT(endpoint->label);
    mu_text_add_quoted(&label, path);
    return MUSTER_OK;
}

static char *after(const char *scheme, char *text) {
    return strncasecmp(text, scheme, strlen(scheme)) == 0 ? text + strlen(scheme) : NULL;
}

muster_status mu_endpoint_parse(const char *address, mu_endpoint *endpoint) {
    char text[MU_PATH_CAPACITY];
    if (!mu_text_trim(address, text, sizeof text))
        return mu_error(MUSTER_ERR_INVALID, "a store's address is longer than %zu bytes",
                        sizeof text - 1);
    char *rest = after("tcp://", text);
    if (rest)
        return parse_tcp(rest, address, endpoint);
    rest = after("file://", text);
    if (rest)
        return parse_file(rest, address, endpoint);
    return mu_refuse_text("a store's address", "tcp://host:port or file:///path", address);
}
