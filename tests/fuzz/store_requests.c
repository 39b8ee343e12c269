/* What clients send the store. Each piece of input is a client's number, a length, and bytes. */
#include "fuzz.h"

#include "store/framing.h"
#include "store/service.h"

enum { CLIENTS = 4, NEEDS_TOKEN = 1, STARTS_NEW = 2 };

typedef struct client {
    mu_session session;
    mu_scan scan;
} client;

static void admit(client *new, bool is_admitted) {
    mu_session_open(&new->session);
    new->scan = (mu_scan){0};
    if (is_admitted)
        new->session.stage = MU_SESSION_ADMITTED;
}

/* Returns false to hang up. */
static bool execute(mu_service *service, client *sender) {
    mu_buffer *input = &sender->session.input;
    for (;;) {
        mu_scan at_once = {0};
        mu_framing framing = mu_scan_request(&sender->scan, mu_bytes_in(input));
        REQUIRE(framing == mu_scan_request(&at_once, mu_bytes_in(input)));
        if (framing != MU_REQUEST_WHOLE)
            return framing == MU_REQUEST_PARTIAL;
        REQUIRE(at_once.length == sender->scan.length && at_once.length <= input->length);
        char *request = copy_of((mu_bytes){input->data, at_once.length});
        bool healthy = mu_service_execute(service, &sender->session, request);
        free(request);
        mu_buffer_consume(input, at_once.length);
        sender->scan = (mu_scan){0};
        if (!healthy || !mu_session_charge(service, &sender->session, 0))
            return false;
    }
}

/* With the clients gone, whatever is counted must be a value or a queue that can be removed. */
static void check_accounts(mu_service *service) {
    mu_table *table = &service->table;
    for (mu_entry *entry; (entry = mu_table_next(table, NULL));) {
        if (entry->queue_length > 0)
            mu_table_pop(table, entry);
        else
            REQUIRE(mu_table_remove(table, (mu_bytes){entry->key, entry->key_length}));
    }
    REQUIRE(table->bytes == 0 && table->entry_count == 0 && table->value_count == 0);
    REQUIRE(service->buffered == 0 && mu_list_empty(&service->woken));
}

FUZZ(input) {
    uint8_t mode = take_byte(&input);
    mu_service service = {.token = {mode & NEEDS_TOKEN ? 't' : '\0'}};
    client clients[CLIENTS];
    mu_list_init(&service.woken);
    for (int i = 0; i < CLIENTS; i++)
        admit(&clients[i], !(mode & STARTS_NEW));
    while (input.length > 0) {
        client *sender = &clients[take_byte(&input) % CLIENTS];
        mu_bytes piece = take_bytes(&input, take_byte(&input));
        mu_buffer_append(&sender->session.input, piece.data, piece.length);
        if (!execute(&service, sender)) {
            mu_session_close(&service, &sender->session);
            admit(sender, !(mode & STARTS_NEW));
        }
    }
    for (int i = 0; i < CLIENTS; i++)
        mu_session_close(&service, &clients[i].session);
    check_accounts(&service);
    mu_table_free(&service.table);
}
