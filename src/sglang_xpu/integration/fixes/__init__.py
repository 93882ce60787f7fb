"""Features that mend a fault of SGLang's own. Each names the versions that have the fault."""
