/* Corten's C API.
 *
 * A function that can fail returns NULL, or an error that the caller must free. Text is UTF-8. What a getter returns
 * lives as long as the object that it came from. Any number of threads may run one model at once. */

#ifndef CORTEN_H
#define CORTEN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The library's version, such as "0.1.0". */
const char *corten_version(void);

/* The backends that work on this machine, separated by commas. */
const char *corten_backends(void);

/* Errors */

typedef struct corten_error corten_error;

typedef enum corten_status {
    CORTEN_OK = 0,
    CORTEN_ERROR_FILE = 1,        /* a file cannot be read or written */
    CORTEN_ERROR_MODEL = 2,       /* the file is no model, or contradicts itself */
    CORTEN_ERROR_UNSUPPORTED = 3, /* the model uses something that Corten lacks */
    CORTEN_ERROR_INPUT = 4,       /* a wrong tensor, option or pointer */
    CORTEN_ERROR_BACKEND = 5,     /* a backend is missing or failed, or Corten has a bug */
    CORTEN_ERROR_MEMORY = 6,      /* an allocation was refused, by the system or by the model's limit */
    CORTEN_ERROR_CANCELLED = 7,
    CORTEN_ERROR_TIMED_OUT = 8
} corten_status;

/* For NULL these give CORTEN_OK and "". */
corten_status corten_error_status(const corten_error *error);
const char *corten_error_message(const corten_error *error);
/* Like every function that frees, it accepts NULL. */
void corten_error_free(corten_error *error);

/* Tensors */

/* The numbers are ONNX's, and so are those of the narrow types that have no name here. An element of fewer than
 * eight bits takes a whole byte. */
typedef int32_t corten_dtype;
enum {
    CORTEN_FLOAT32 = 1,
    CORTEN_UINT8 = 2,
    CORTEN_INT8 = 3,
    CORTEN_UINT16 = 4,
    CORTEN_INT16 = 5,
    CORTEN_INT32 = 6,
    CORTEN_INT64 = 7,
    CORTEN_BOOL = 9,
    CORTEN_FLOAT16 = 10,
    CORTEN_FLOAT64 = 11,
    CORTEN_UINT32 = 12,
    CORTEN_UINT64 = 13,
    CORTEN_BFLOAT16 = 16
};

/* The bytes of one element, or 0 if there is no such type. */
size_t corten_dtype_size(corten_dtype dtype);

/* A dense row-major array in the host's memory. It owns nothing. */
typedef struct corten_tensor {
    const char *name;
    corten_dtype dtype;
    size_t rank;
    const int64_t *shape;
    const void *data;
    size_t bytes; /* exactly those of the type and shape */
} corten_tensor;

/* Stopping */

typedef struct corten_cancel corten_cancel;

/* Stops the calls that it is given to, so many seconds from now or when it is asked to. INFINITY is no timeout. */
corten_cancel *corten_cancel_new(double seconds);
/* Stops those calls, and all later ones. Any thread may ask, and so may a signal's handler. */
void corten_cancel_request(const corten_cancel *cancel);
void corten_cancel_free(corten_cancel *cancel);

/* Models */

typedef struct corten_model corten_model;

/* A field that is zero has its default. */
typedef struct corten_options {
    const char *backends;  /* in order of preference, as in "cuda,cpu"; the default is "cpu" */
    size_t threads;        /* the default is CORTEN_THREADS, or else the physical cores that the process may use */
    const char *precision; /* "exact", the default, or "f16" or "bf16" */
    size_t memory_limit;   /* in bytes; the default is CORTEN_MEMORY_LIMIT, or else what the system can spare */
    const corten_cancel *cancel; /* stops the loading; the model does not keep it */
} corten_options;

/* Opens a file of any format that Corten reads. `options` may be NULL. On failure, `*model` is NULL. */
corten_error *corten_model_load(const char *path, const corten_options *options, corten_model **model);

/* The same for a file's content, which is copied. */
corten_error *corten_model_load_bytes(const void *data, size_t bytes, const corten_options *options,
                                      corten_model **model);

/* The model as one of a TFLite file's signatures calls it. The two share their state, and may be freed in any order. */
corten_error *corten_model_signature(const corten_model *model, const char *name, corten_model **signature);

/* Writes a .corten file, whole or not at all, that holds the model, its weights and the graphs of its calls so far. */
corten_error *corten_model_save(const corten_model *model, const char *path);

/* Makes a stateful model forget its earlier calls. */
corten_error *corten_model_reset(const corten_model *model);

void corten_model_free(corten_model *model);

/* An input or output as the file declares it. */
typedef struct corten_port {
    const char *name;
    corten_dtype dtype;
    size_t rank;
    const int64_t *shape;          /* -1 for an open size */
    const char *const *axis_names; /* the file's name for each open size, or "" */
    double scale;                  /* 0 unless it is quantised: real = (stored - zero_point) * scale */
    int64_t zero_point;
    bool has_shape; /* if not, even the rank is open, and `rank` is 0 */
    bool is_optional;
    bool is_sequence; /* such an input cannot be given in C */
} corten_port;

size_t corten_model_input_count(const corten_model *model);
size_t corten_model_output_count(const corten_model *model);
/* NULL past the last. */
const corten_port *corten_model_input(const corten_model *model, size_t index);
const corten_port *corten_model_output(const corten_model *model, size_t index);

/* What the file states about itself under `key`, or NULL. */
const char *corten_model_metadata(const corten_model *model, const char *key);

/* Running */

typedef struct corten_results corten_results;

/* The inputs go by their names, in any order. They are read in place, and only during the call. The results share no
 * memory with them or with a later call, and may outlive the model. On failure, `*results` is NULL. */
corten_error *corten_model_run(const corten_model *model, const corten_tensor *inputs, size_t input_count,
                               corten_results **results);

/* The same, unless `cancel` stops it. The model can then be run again, and its state is as it was before. */
corten_error *corten_model_run_until(const corten_model *model, const corten_tensor *inputs, size_t input_count,
                                     const corten_cancel *cancel, corten_results **results);

/* The results are in the model's output order. The tensors of a sequence "y" are "y[0]", "y[1]" and so on. */
size_t corten_results_count(const corten_results *results);
/* NULL if there is no such result. */
const corten_tensor *corten_results_get(const corten_results *results, size_t index);
const corten_tensor *corten_results_find(const corten_results *results, const char *name);

/* Freeing results before the next run lets it reuse their memory. */
void corten_results_free(corten_results *results);

#ifdef __cplusplus
}
#endif

#endif
