#include "store/framing.h"

/* Arguments are records of a key and its values, then perhaps an integer. */
typedef struct shape {
    uint8_t record_strings;
    bool is_list; /* a count of records comes first; otherwise there is one */
    uint8_t integer_bytes;
} shape;

static const shape shapes[MU_STORE_OPCODES] = {
    [MU_STORE_VALIDATE] = {0, false, 4},    [MU_STORE_SET] = {2, false, 0},
    [MU_STORE_COMPARE_SET] = {3, false, 0}, [MU_STORE_GET] = {1, false, 0},
    [MU_STORE_ADD] = {1, false, 8},         [MU_STORE_CHECK] = {1, true, 0},
    [MU_STORE_WAIT] = {1, true, 0},         [MU_STORE_NUM_KEYS] = {0, false, 0},
    [MU_STORE_DELETE] = {1, false, 0},      [MU_STORE_APPEND] = {2, false, 0},
    [MU_STORE_MULTI_GET] = {1, true, 0},    [MU_STORE_MULTI_SET] = {2, true, 0},
    [MU_STORE_CANCEL_WAIT] = {0, false, 0}, [MU_STORE_PING] = {0, false, 4},
    [MU_STORE_QUEUE_PUSH] = {2, false, 0},  [MU_STORE_QUEUE_POP] = {1, false, 0},
    [MU_STORE_QUEUE_LEN] = {1, false, 0},   [MU_STORE_LIST_KEYS] = {0, false, 0},
    [MU_STORE_BARRIER] = {1, false, 8},
};

static bool peek_u64(mu_bytes input, size_t offset, uint64_t *number) {
    if (input.length < offset + sizeof *number)
        return false;
    memcpy(number, input.data + offset, sizeof *number);
    return true;
}

static mu_framing scan_strings(mu_scan *scan, const shape *form, mu_bytes input) {
    for (; scan->strings_seen < scan->string_count; scan->strings_seen++) {
        bool is_key = scan->strings_seen % form->record_strings == 0;
        uint64_t length = 0;
        if (!peek_u64(input, scan->length, &length))
            return MU_REQUEST_PARTIAL;
        if (length > (is_key ? MU_STORE_LONGEST_KEY : MU_STORE_LONGEST_VALUE))
            return MU_REQUEST_BAD;
        scan->length += sizeof length + length;
        if (scan->length > MU_STORE_LONGEST_REQUEST)
            return MU_REQUEST_BAD;
    }
    if (input.length < scan->length + form->integer_bytes)
        return MU_REQUEST_PARTIAL;
    scan->length += form->integer_bytes;
    return MU_REQUEST_WHOLE;
}

mu_framing mu_scan_request(mu_scan *scan, mu_bytes input) {
    if (input.length == 0)
        return MU_REQUEST_PARTIAL;
    uint8_t opcode = (uint8_t)input.data[0];
    if (opcode >= MU_STORE_OPCODES)
        return MU_REQUEST_BAD;
    const shape *form = &shapes[opcode];
    if (scan->length == 0) {
        uint64_t records = 1;
        if (form->is_list && !peek_u64(input, sizeof opcode, &records))
            return MU_REQUEST_PARTIAL;
        if (records > MU_STORE_LONGEST_LIST)
            return MU_REQUEST_BAD;
        scan->length = sizeof opcode + (form->is_list ? sizeof records : 0);
        scan->string_count = records * form->record_strings;
    }
    return scan_strings(scan, form, input);
}
