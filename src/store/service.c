#include "store/service.h"

#include "base/hash.h"

#include <stdlib.h>

typedef struct mu_waiter {
    mu_list link;
    mu_entry *entry; /* NULL once met */
    mu_session *session;
    int64_t goal; /* of a barrier */
} mu_waiter;

typedef struct request {
    mu_service *service;
    mu_table *table;
    mu_session *session;
    mu_buffer *reply;
    const char *at;
} request;

/* ---- Sessions and their waits ---- */

void mu_session_open(mu_session *session) {
    *session = (mu_session){.stage = MU_SESSION_NEW};
    mu_list_init(&session->woken_link);
}

void mu_session_clear_woken(mu_session *session) {
    mu_list_remove(&session->woken_link);
    mu_list_init(&session->woken_link);
}

bool mu_session_charge(mu_service *service, mu_session *session, size_t extra) {
    size_t held = session->input.capacity + session->output.capacity +
                  session->waiter_count * sizeof(mu_waiter) + extra;
    size_t charge = held - MU_MIN(held, MU_SESSION_ALLOWANCE);
    size_t total = service->buffered - session->charged + charge;
    if (total > MU_SERVICE_MOST_BUFFERED)
        return false;
    service->buffered = total;
    session->charged = charge;
    return !session->input.failed && !session->output.failed;
}

static void end_wait(mu_service *service, mu_session *session) {
    for (size_t i = 0; i < session->waiter_count; i++) {
        mu_waiter *waiter = &session->waiters[i];
        if (waiter->entry) {
            mu_list_remove(&waiter->link);
            mu_table_prune(&service->table, waiter->entry);
        }
    }
    free(session->waiters);
    session->waiters = NULL;
    session->waiter_count = session->unmet_count = 0;
}

void mu_session_close(mu_service *service, mu_session *session) {
    end_wait(service, session);
    mu_session_clear_woken(session);
    mu_buffer_free(&session->input);
    mu_buffer_free(&session->output);
    service->buffered -= session->charged;
}

/* A session has one wait at a time, so this drops any earlier one. */
static bool begin_wait(request *asked, size_t most_keys) {
    end_wait(asked->service, asked->session);
    if (!mu_session_charge(asked->service, asked->session, most_keys * sizeof(mu_waiter)))
        return false;
    asked->session->waiters = malloc(MU_MAX(most_keys, 1) * sizeof(mu_waiter));
    return asked->session->waiters != NULL;
}

static void add_waiter(mu_session *session, mu_entry *entry, mu_list *list, int64_t goal) {
    mu_waiter *waiter = &session->waiters[session->waiter_count++];
    *waiter = (mu_waiter){.entry = entry, .session = session, .goal = goal};
    mu_list_append(list, &waiter->link);
    session->unmet_count++;
}

static void finish_wait(mu_service *service, mu_session *session) {
    end_wait(service, session);
    mu_put_byte(&session->output, MU_STORE_READY);
    if (mu_list_empty(&session->woken_link))
        mu_list_append(&service->woken, &session->woken_link);
}

static void meet(mu_service *service, mu_waiter *waiter) {
    mu_list_remove(&waiter->link);
    waiter->entry = NULL;
    if (--waiter->session->unmet_count == 0)
        finish_wait(service, waiter->session);
}

/* Takes the result of a write to the table, and says whether it succeeded. */
static bool wake_all(request *asked, mu_entry *entry) {
    if (!entry)
        return false;
    MU_LIST_EACH(node, &entry->waiters)
        meet(asked->service, MU_CONTAINER(node, mu_waiter, link));
    return true;
}

static void open_barrier(mu_service *service, mu_entry *entry, int64_t total) {
    entry->lowest_goal = INT64_MAX;
    MU_LIST_EACH(node, &entry->barrier) {
        mu_waiter *waiter = MU_CONTAINER(node, mu_waiter, link);
        if (waiter->goal <= total)
            meet(service, waiter);
        else
            entry->lowest_goal = MU_MIN(entry->lowest_goal, waiter->goal);
    }
}

/* ---- Requests ---- */

static bool reply_with(request *asked, mu_bytes string) {
    size_t needed = sizeof(uint64_t) + string.length;
    size_t room = asked->reply->capacity - asked->reply->length;
    if (needed > room && !mu_session_charge(asked->service, asked->session, needed))
        return false;
    mu_put_string(asked->reply, string);
    return true;
}

static bool is_present(const mu_table *table, mu_bytes key) {
    const mu_entry *entry = mu_table_find(table, key);
    return entry && (entry->value || entry->queue_length > 0);
}

static bool do_set(request *asked) {
    mu_bytes key = mu_take_string(&asked->at);
    return wake_all(asked, mu_table_set(asked->table, key, mu_take_string(&asked->at)));
}

static bool do_append(request *asked) {
    mu_bytes key = mu_take_string(&asked->at);
    return wake_all(asked, mu_table_append(asked->table, key, mu_take_string(&asked->at)));
}

static bool do_get(request *asked) {
    return reply_with(asked, mu_table_get(asked->table, mu_take_string(&asked->at)));
}

static bool for_each_record(request *asked, bool (*handle)(request *)) {
    for (uint64_t left = mu_take_u64(&asked->at); left > 0; left--) {
        if (!handle(asked))
            return false;
    }
    return true;
}

static bool do_multi_set(request *asked) {
    return for_each_record(asked, do_set);
}

static bool do_multi_get(request *asked) {
    return for_each_record(asked, do_get);
}

static bool do_compare_set(request *asked) {
    mu_bytes key = mu_take_string(&asked->at);
    mu_bytes expected = mu_take_string(&asked->at);
    mu_bytes desired = mu_take_string(&asked->at);
    if (mu_table_matches(asked->table, key, expected) &&
        !wake_all(asked, mu_table_set(asked->table, key, desired)))
        return false;
    mu_bytes current = mu_table_get(asked->table, key);
    return reply_with(asked, current.data ? current : expected);
}

static mu_entry *add(request *asked, mu_bytes key, int64_t amount, mu_counter *counter) {
    if (!mu_table_sum(asked->table, key, amount, counter))
        return NULL;
    mu_entry *entry = mu_table_set(asked->table, key, mu_bytes_of(counter->digits));
    if (wake_all(asked, entry) && counter->total >= entry->lowest_goal)
        open_barrier(asked->service, entry, counter->total);
    return entry;
}

static bool do_add(request *asked) {
    mu_bytes key = mu_take_string(&asked->at);
    mu_counter counter;
    if (!add(asked, key, (int64_t)mu_take_u64(&asked->at), &counter))
        return false;
    mu_put_u64(asked->reply, (uint64_t)counter.total);
    return true;
}

static bool do_barrier(request *asked) {
    mu_bytes key = mu_take_string(&asked->at);
    int64_t goal = (int64_t)mu_take_u64(&asked->at);
    mu_counter counter;
    mu_entry *entry = add(asked, key, 1, &counter);
    if (!entry || !begin_wait(asked, 1))
        return false;
    if (counter.total >= goal) {
        finish_wait(asked->service, asked->session);
    } else {
        add_waiter(asked->session, entry, &entry->barrier, goal);
        entry->lowest_goal = MU_MIN(entry->lowest_goal, goal);
    }
    return true;
}

static bool next_is_present(request *asked) {
    return is_present(asked->table, mu_take_string(&asked->at));
}

static bool do_check(request *asked) {
    bool ready = for_each_record(asked, next_is_present);
    mu_put_byte(asked->reply, ready ? MU_STORE_READY : MU_STORE_NOT_READY);
    return true;
}

static bool wait_for_next(request *asked) {
    mu_bytes key = mu_take_string(&asked->at);
    if (is_present(asked->table, key))
        return true;
    mu_entry *entry = mu_table_open(asked->table, key);
    if (entry)
        add_waiter(asked->session, entry, &entry->waiters, 0);
    return entry != NULL;
}

static bool do_wait(request *asked) {
    const char *count = asked->at;
    if (!begin_wait(asked, mu_take_u64(&count)) || !for_each_record(asked, wait_for_next))
        return false;
    if (asked->session->unmet_count == 0)
        finish_wait(asked->service, asked->session);
    return true;
}

static bool do_cancel_wait(request *asked) {
    end_wait(asked->service, asked->session);
    mu_put_byte(asked->reply, MU_STORE_CANCELLED);
    return true;
}

static bool do_num_keys(request *asked) {
    mu_put_u64(asked->reply, asked->table->value_count);
    return true;
}

static bool do_list_keys(request *asked) {
    do_num_keys(asked);
    for (mu_entry *entry = NULL; (entry = mu_table_next(asked->table, entry));) {
        if (entry->value && !reply_with(asked, (mu_bytes){entry->key, entry->key_length}))
            return false;
    }
    return true;
}

static bool do_delete(request *asked) {
    mu_put_u64(asked->reply, mu_table_remove(asked->table, mu_take_string(&asked->at)));
    return true;
}

static bool do_ping(request *asked) {
    mu_put_u32(asked->reply, mu_take_u32(&asked->at));
    return true;
}

static bool do_queue_push(request *asked) {
    mu_bytes key = mu_take_string(&asked->at);
    mu_entry *entry = mu_table_push(asked->table, key, mu_take_string(&asked->at));
    if (entry && !mu_list_empty(&entry->waiters))
        meet(asked->service, MU_CONTAINER(entry->waiters.next, mu_waiter, link));
    return entry != NULL;
}

/* Gives the entry if its queue is not empty. */
static mu_entry *reply_with_queue_length(request *asked) {
    mu_entry *entry = mu_table_find(asked->table, mu_take_string(&asked->at));
    mu_put_u64(asked->reply, entry ? entry->queue_length : 0);
    return entry && entry->queue_length > 0 ? entry : NULL;
}

static bool do_queue_len(request *asked) {
    reply_with_queue_length(asked);
    return true;
}

static bool do_queue_pop(request *asked) {
    mu_entry *entry = reply_with_queue_length(asked);
    if (!entry)
        return true;
    if (!reply_with(asked, mu_entry_front(entry)))
        return false;
    mu_table_pop(asked->table, entry);
    return true;
}

/* ---- Admission ---- */

static bool do_validate(request *asked) {
    if (asked->session->stage != MU_SESSION_NEW || mu_take_u32(&asked->at) != MU_STORE_MAGIC)
        return false;
    asked->session->stage = *asked->service->token ? MU_SESSION_NEEDS_TOKEN : MU_SESSION_ADMITTED;
    return true;
}

static bool check_token(request *asked) {
    const size_t prefix = sizeof MU_STORE_TOKEN_KEY - 1;
    mu_bytes token = mu_bytes_of(asked->service->token);
    mu_bytes key = mu_take_u64(&asked->at) == 1 ? mu_take_string(&asked->at) : mu_bytes_of("");
    bool holds = key.length == prefix + token.length &&
                 memcmp(key.data, MU_STORE_TOKEN_KEY, prefix) == 0 &&
                 mu_secrets_equal(key.data + prefix, token.data, token.length);
    mu_put_byte(asked->reply, holds ? MU_STORE_READY : MU_STORE_REFUSED);
    if (holds)
        asked->session->stage = MU_SESSION_ADMITTED;
    return holds;
}

bool mu_service_execute(mu_service *service, mu_session *session, const char *bytes) {
    static bool (*const handlers[MU_STORE_OPCODES])(request *) = {
        [MU_STORE_VALIDATE] = do_validate,
        [MU_STORE_SET] = do_set,
        [MU_STORE_COMPARE_SET] = do_compare_set,
        [MU_STORE_GET] = do_get,
        [MU_STORE_ADD] = do_add,
        [MU_STORE_CHECK] = do_check,
        [MU_STORE_WAIT] = do_wait,
        [MU_STORE_NUM_KEYS] = do_num_keys,
        [MU_STORE_DELETE] = do_delete,
        [MU_STORE_APPEND] = do_append,
        [MU_STORE_MULTI_GET] = do_multi_get,
        [MU_STORE_MULTI_SET] = do_multi_set,
        [MU_STORE_CANCEL_WAIT] = do_cancel_wait,
        [MU_STORE_PING] = do_ping,
        [MU_STORE_QUEUE_PUSH] = do_queue_push,
        [MU_STORE_QUEUE_POP] = do_queue_pop,
        [MU_STORE_QUEUE_LEN] = do_queue_len,
        [MU_STORE_LIST_KEYS] = do_list_keys,
        [MU_STORE_BARRIER] = do_barrier,
    };
    request asked = {service, &service->table, session, &session->output, bytes + 1};
    uint8_t opcode = (uint8_t)bytes[0];
    if (session->stage == MU_SESSION_NEW && opcode != MU_STORE_VALIDATE)
        return false;
    if (session->stage == MU_SESSION_NEEDS_TOKEN && opcode != MU_STORE_PING)
        return opcode == MU_STORE_CHECK && check_token(&asked);
    return handlers[opcode](&asked);
}
