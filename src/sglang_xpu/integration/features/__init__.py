"""What we supply to SGLang. `core.feature` says what a feature holds."""
