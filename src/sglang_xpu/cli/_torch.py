"""The torch that every install takes. As a program, it prints that for the Makefile and the Dockerfile."""

REQUIREMENTS = ("torch==2.14.1", "torchvision==0.29.1")

if __name__ == "__main__":
    print(*REQUIREMENTS)
