/* A backend for Corten in a shared library. It links against nothing of Corten's: see docs/plugins.md.
 *
 * Corten offers a model's operations one by one. The plug-in runs those that it takes, and the next backend in the
 * user's list runs the others. */
#ifndef CORTEN_PLUGIN_H
#define CORTEN_PLUGIN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Changes with the layout or meaning of anything here. New kinds of operation and new types do not change it, so
 * decline those that you do not know. */
#define CORTEN_PLUGIN_VERSION 1

/* The size of `message`, in which a function that returns false may leave the cause as UTF-8 text. */
#define CORTEN_PLUGIN_MESSAGE_SIZE 512

/* A tensor in host memory. Element (i, j, ..) is at data[i * strides[0] + j * strides[1] + ..]. */
typedef struct corten_plugin_operand {
    const char *dtype; /* NumPy's name, such as "float32" */
    size_t rank;
    const size_t *shape;
    /* In elements. An input's may be zero or negative. A result is dense and row-major, and so is a constant apart from
     * axes along which it repeats. An axis of size one may have any stride. */
    const ptrdiff_t *strides;
    /* Aligned for its type. Inputs are read-only. NULL in `supports`, and in `prepare` unless the operand is constant. */
    void *data;
    /* Its elements stay at the same address, unchanged, from `prepare` to `release`. */
    bool is_constant;
} corten_plugin_operand;

typedef struct corten_plugin_attribute {
    const char *name;
    size_t count;
    const double *values;
} corten_plugin_attribute;

/* It and all that it points to, but for constants' data, last for one call of a function. */
typedef struct corten_plugin_operation {
    const char *kind; /* "matmul", "conv" and so on */
    size_t input_count;
    const corten_plugin_operand *inputs;
    corten_plugin_operand result;
    size_t attribute_count;
    const corten_plugin_attribute *attributes;
    /* If not, `supports` and `prepare` see the sizes, strides and padding of one call, and `run` must take any. */
    bool is_fixed;
} corten_plugin_operation;

/* Each function may be called on any thread. Calls of `open` and `close` take turns among themselves. The others may
 * be running on several threads at once, also while another model opens or closes, and `run` even with the same
 * `prepared`. None may throw or jump out. Only `supports` and `run` are required. */
typedef struct corten_plugin {
    uint32_t version; /* CORTEN_PLUGIN_VERSION; it stays first in every version */
    const char *name; /* shown beside the steps that the plug-in runs */

    /* Once for each model. `threads` is how many the user allows. */
    bool (*open)(size_t threads, void **state, char *message);
    /* After a successful `open`, once all that was prepared has been released. */
    void (*close)(void *state);

    bool (*supports)(void *state, const corten_plugin_operation *operation);

    /* Once for each plan that has the operation: the place to pack or upload constants. */
    bool (*prepare)(void *state, const corten_plugin_operation *operation, void **prepared, char *message);
    /* After a successful `prepare`, when its plan is dropped. */
    void (*release)(void *state, void *prepared);

    /* Writes every element of the result, which starts with any contents and overlaps no input. */
    bool (*run)(void *state, void *prepared, const corten_plugin_operation *operation, char *message);
} corten_plugin;

/* The one symbol that a plug-in defines. The table must last as long as the process. `host_version` lets a library
 * serve several versions. */
#ifdef _WIN32
__declspec(dllexport)
#else
__attribute__((visibility("default")))
#endif
const corten_plugin *corten_plugin_table(uint32_t host_version);

/* The values of the attribute with this name, or NULL. */
static inline const double *corten_plugin_find(const corten_plugin_operation *operation, const char *name) {
    for (size_t index = 0; index < operation->attribute_count; index++) {
        if (strcmp(operation->attributes[index].name, name) == 0) return operation->attributes[index].values;
    }
    return NULL;
}

#ifdef __cplusplus
}
#endif

#endif
