/* Plays many ranks against a store on loopback, each on a connection of its own and with the
 * requests of a real rendezvous (docs/store.md), and checks every reply.
 *
 *   bench_store serve        hosts muster's store, prints its port, and waits for end of input
 *   bench_store PORT RANKS   prints the seconds until every rank has its neighbours' entries, and
 *                            keeps the connections until end of input */
#include "common/text.h"

#include <arpa/inet.h>
#include <err.h>
#include <muster.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <time.h>
#include <unistd.h>

enum { VALIDATE = 0, COMPARE_SET = 2, ADD = 4, CHECK = 5, WAIT = 6, MULTI_GET = 10, PING = 13 };
enum { GREET, TICKET, PUBLISH, COUNT, WAIT_FIRST, GET_FIRST, WAIT_NEAR, GET_NEAR, DONE };
/* More unanswered connections than the server's backlog holds would time the kernel's retries. */
enum { MOST_GREETING = 512, MOST_RANKS = 25000, ENTRY_SIZE = 101, PATIENCE_MS = 60000 };

#define PREFIX "/muster/1/0/5:world/0/"

typedef struct message {
    size_t length;
    char data[4096];
} message;

typedef struct player {
    int fd;
    int step;
    size_t received;
} player;

static player players[MOST_RANKS];
static int size;

static void put(message *to, const void *data, size_t length) {
    memcpy(to->data + to->length, data, length);
    to->length += length;
}

/* Little-endian. */
static void put_number(message *to, uint64_t number, size_t bytes) {
    put(to, &number, bytes);
}

static void put_text(message *to, const char *text) {
    put_number(to, strlen(text), 8);
    put(to, text, strlen(text));
}

static void put_key(message *to, const char *kind, int rank) {
    char key[64];
    snprintf(key, sizeof key, PREFIX "%s/%d", kind, rank);
    put_text(to, key);
}

static void put_entry(message *to, int rank) {
    char entry[ENTRY_SIZE] = {0};
    memcpy(entry, &rank, sizeof rank);
    put_number(to, sizeof entry, 8);
    put(to, entry, sizeof entry);
}

static void compose_greeting(message *request, message *reply) {
    put_number(request, VALIDATE, 1);
    put_number(request, 0x3C85F7CE, 4);
    put_number(request, PING, 1);
    put_number(request, 7, 4);
    put_number(request, CHECK, 1);
    put_number(request, 1, 8);
    put_text(request, "/muster/token/");
    put_number(reply, 7, 4);
    put_number(reply, 1, 1);
}

/* Of rank 0's entry, or of those 1, 2, 4... ranks ahead. */
static void compose_fetch(int rank, int step, message *request, message *reply) {
    bool waits = step == WAIT_FIRST || step == WAIT_NEAR;
    int count = 1;
    while (step >= WAIT_NEAR && 1 << count < size)
        count++;
    put_number(request, waits ? WAIT : MULTI_GET, 1);
    put_number(request, (uint64_t)count, 8);
    for (int i = 0; i < count; i++) {
        int other = step >= WAIT_NEAR ? (rank + (1 << i)) % size : 0;
        put_key(request, "1", other);
        if (!waits)
            put_entry(reply, other);
    }
    if (waits)
        put_number(reply, 0, 1);
}

static void compose(int rank, int step, message *request, message *reply) {
    request->length = reply->length = 0;
    if (step == GREET) {
        compose_greeting(request, reply);
    } else if (step == TICKET || step == COUNT) {
        put_number(request, ADD, 1);
        if (step == TICKET)
            put_key(request, "ticket", rank);
        else
            put_text(request, "init/");
        put_number(request, 1, 8);
        put_number(reply, 1, 8);
    } else if (step == PUBLISH) {
        put_number(request, COMPARE_SET, 1);
        put_key(request, "1", rank);
        put_text(request, "");
        put_entry(request, rank);
        put_entry(reply, rank);
    } else {
        compose_fetch(rank, step, request, reply);
    }
}

static void send_step(int rank) {
    message request;
    message reply;
    compose(rank, players[rank].step, &request, &reply);
    if (send(players[rank].fd, request.data, request.length, MSG_NOSIGNAL) < 0)
        err(EXIT_FAILURE, "rank %d cannot send", rank);
}

/* Gives whether the step is over. */
static bool receive_step(int rank) {
    player *self = &players[rank];
    message request;
    message reply;
    char data[sizeof reply.data];
    compose(rank, self->step, &request, &reply);
    ssize_t got = recv(self->fd, data, reply.length - self->received, 0);
    if (got <= 0)
        errx(EXIT_FAILURE, "rank %d lost the store", rank);
    /* The count of workers depends on the order of arrival. */
    if (self->step != COUNT && memcmp(data, reply.data + self->received, (size_t)got) != 0)
        errx(EXIT_FAILURE, "rank %d got a wrong reply at step %d", rank, self->step);
    self->received = (self->received + (size_t)got) % reply.length;
    return self->received == 0;
}

static void arrive(int rank, int port, int poller) {
    struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct epoll_event readable = {.events = EPOLLIN, .data.u32 = (uint32_t)rank};
    int fd = players[rank].fd = socket(AF_INET, SOCK_STREAM, 0);
    /* Closing with a reset leaves no port in TIME_WAIT to slow the next run. */
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, 2 * sizeof(int)) ||
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) ||
        connect(fd, (struct sockaddr *)&address, sizeof address) ||
        epoll_ctl(poller, EPOLL_CTL_ADD, fd, &readable))
        err(EXIT_FAILURE, "rank %d cannot connect", rank);
    send_step(rank);
}

static void play(int port) {
    int poller = epoll_create1(0);
    for (int arrived = 0, greeted = 0, done = 0; done < size;) {
        struct epoll_event events[256];
        while (arrived < size && arrived - greeted < MOST_GREETING)
            arrive(arrived++, port, poller);
        int count = epoll_wait(poller, events, sizeof events / sizeof events[0], PATIENCE_MS);
        if (count == 0)
            errx(EXIT_FAILURE, "the store has stopped answering");
        for (int i = 0; i < count; i++) {
            int rank = (int)events[i].data.u32;
            int *step = &players[rank].step;
            if (!receive_step(rank))
                continue;
            greeted += *step == GREET;
            *step = rank == 0 && *step == PUBLISH ? WAIT_NEAR : *step + 1;
            done += *step == DONE;
            if (*step != DONE)
                send_step(rank);
        }
    }
}

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    muster_store *store = NULL;
    int64_t port = 0;
    int64_t ranks = 0;
    if (argc == 2 && strcmp(argv[1], "serve") == 0) {
        if (muster_store_serve("tcp://127.0.0.1:0", &store) != MUSTER_OK)
            errx(EXIT_FAILURE, "%s", muster_last_error());
        printf("%d\n", muster_store_port(store));
    } else if (argc == 3 && cli_parse_integer(argv[1], 1, UINT16_MAX, &port) &&
               cli_parse_integer(argv[2], 2, MOST_RANKS, &ranks)) {
        double start = seconds_now();
        size = (int)ranks;
        play((int)port);
        printf("%.6f\n", seconds_now() - start);
    } else {
        errx(2, "usage: bench_store serve | bench_store PORT RANKS (2 to %d)", MOST_RANKS);
    }
    fflush(stdout);
    while (getchar() != EOF)
        continue;
    muster_store_close(store);
    return EXIT_SUCCESS;
}
