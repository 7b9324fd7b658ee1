"""The kinds of released surface. data/surface has a file for each."""

from contextlib import nullcontext

from tests.compatibility import surface_http as http
from tests.compatibility import surface_offline as offline

# Kind: (what lists it, what turns a scratch folder into that function's argument).
KINDS = {
    "python_names": (offline.python_names, nullcontext),
    "llm_keywords": (offline.llm_keywords, nullcontext),
    "flags": (offline.flags, nullcontext),
    "variables": (offline.variables, nullcontext),
    "routes": (http.routes, http.serve_split),
    "request_fields": (http.request_fields, http.serve_split),
    "reply_fields": (http.reply_fields, http.serve_split),
    "errors": (http.errors, http.serve_split),
    "metrics": (http.metrics, http.serve_split),
    "bench_json": (http.bench_json, http.serve_split),
    "speech": (http.speech, http.serve_speech),
}
