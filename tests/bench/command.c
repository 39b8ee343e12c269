#include "command.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

const char *run_command(int status, const char *line) {
    static char output[1 << 17];
    char script[2048];
    setenv("BUILD", BUILD_FOLDER, 1);
    snprintf(script, sizeof script,
             "export PATH=\"$BUILD/bin:$PATH\" LD_LIBRARY_PATH=\"$BUILD/stand-ins\" "
             "UCX_NET_DEVICES=lo; exec 2>&1; %s",
             line);
    FILE *pipe = popen(script, "r");
    CHECK(pipe);
    output[fread(output, 1, sizeof output - 1, pipe)] = '\0';
    int ended = pclose(pipe);
    if (!WIFEXITED(ended) || WEXITSTATUS(ended) != status)
        FAIL("`%s` ended with 0x%x, not status %d, after printing:\n%s", line, ended, status,
             output);
    return output;
}

int count_pieces(const char *text, const char *piece) {
    int count = 0;
    for (; (text = strstr(text, piece)); text++)
        count++;
    return count;
}
