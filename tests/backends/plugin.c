/* A plug-in for the tests: softmax, a log of every call and offer, and the fault that a macro asks for. */

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <threads.h>

#include "corten_plugin.h"

#ifndef NAME
#define NAME "probe"
#endif
#ifndef VERSION
#define VERSION CORTEN_PLUGIN_VERSION
#endif
#ifndef RUN
#define RUN run
#endif
#ifndef TABLE
#define TABLE &table
#endif
#ifndef FAILS
#define FAILS ""
#endif
#ifndef CAUSE
#define CAUSE strcpy(message, "the device is unplugged")
#endif

static bool enter(FILE *log, const char *function, char *message) {
    fprintf(log, "{\"call\": \"%s\"}\n", function);
    if (strcmp(function, FAILS) != 0) return true;
    CAUSE;
    return false;
}

static bool open_log(size_t threads, void **state, char *message) {
#ifdef SLOW_TO_OPEN
    static volatile bool is_opening;
    if (is_opening) return strcpy(message, "it is being opened already"), false;
    is_opening = true;
    thrd_sleep(&(struct timespec){.tv_nsec = 50000000}, NULL);
    is_opening = false;
#endif
    FILE *log = *state = fopen("calls.jsonl", "w");
    setvbuf(log, NULL, _IONBF, 0);
    fprintf(log, "{\"threads\": %zu}\n", threads);
    return enter(log, "open", message);
}

static void close_log(void *state) {
    enter(state, "close", NULL);
    fclose(state);
}

static void describe(FILE *log, const corten_plugin_operand *operand) {
    fprintf(log, "\"%s%s", operand->is_constant ? "constant " : "", operand->dtype);
    for (size_t axis = 0; axis < operand->rank; axis++) fprintf(log, " %zu", operand->shape[axis]);
    fprintf(log, "\"");
}

static bool supports(void *log, const corten_plugin_operation *op) {
    fprintf(log, "{\"kind\": \"%s\", \"is_fixed\": %s, \"operands\": [", op->kind, op->is_fixed ? "true" : "false");
    for (size_t index = 0; index < op->input_count; index++) {
        describe(log, &op->inputs[index]);
        fprintf(log, ", ");
    }
    describe(log, &op->result);
    for (const corten_plugin_attribute *own = op->attributes; own < op->attributes + op->attribute_count; own++) {
        fprintf(log, "], \"%s\": [", own->name);
        for (size_t index = 0; index < own->count; index++) fprintf(log, "%s%g", index ? ", " : "", own->values[index]);
    }
    fprintf(log, "]}\n");
    return strcmp(op->kind, "softmax") == 0 && op->result.rank == 2 && strcmp(op->result.dtype, "float32") == 0;
}

static bool prepare(void *state, const corten_plugin_operation *op, void **prepared, char *message) {
    if (!enter(state, "prepare", message)) return false;
    size_t *columns = *prepared = malloc(sizeof(size_t));
    *columns = op->result.shape[1];
    return true;
}

static void release(void *state, void *prepared) {
    enter(state, "release", NULL);
    free(prepared);
}

static bool run(void *state, void *prepared, const corten_plugin_operation *op, char *message) {
#ifdef UNDEFINED
    extern void UNDEFINED(void);
    UNDEFINED();
#endif
    if (!enter(state, "run", message)) return false;
    ptrdiff_t rows = op->result.shape[0], columns = *(size_t *)prepared;
    const ptrdiff_t *strides = op->inputs[0].strides;
    const float *x = op->inputs[0].data;
    for (float *y = op->result.data; rows--; x += strides[0], y += columns) {
        float total = 0;
        for (ptrdiff_t column = 0; column < columns; column++) total += y[column] = expf(x[column * strides[1]]);
        for (ptrdiff_t column = 0; column < columns; column++) y[column] /= total;
    }
    return true;
}

const corten_plugin *corten_plugin_table(uint32_t host_version) {
    static const corten_plugin table = {VERSION, NAME, open_log, close_log, supports, prepare, release, RUN};
    return host_version == CORTEN_PLUGIN_VERSION ? TABLE : NULL;
}
