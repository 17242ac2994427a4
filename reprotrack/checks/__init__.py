"""doctor, soak and ops. Frameworks and native libraries are only ever loaded in child processes."""
