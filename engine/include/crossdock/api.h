#pragma once

// Defines how the shared library exports its symbols.

/// Marks what the shared library exports. Every other symbol is hidden.
#define CROSSDOCK_API __attribute__((visibility("default")))
