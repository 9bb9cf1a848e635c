"""What turns the scripts in tutorials/ into notebooks and the site."""

# Stored and published outputs must not depend on the machine or the data of whoever makes them.
ENVIRONMENT = {
    "EVERYRANK_DEVICE": "cpu",
    "EVERYRANK_CIFAR10": "generated",
    "CUDA_VISIBLE_DEVICES": "",  # Some lessons choose their device by hand.
}
# Every notebook's. No Python version here: it would differ between authors.
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python", "pygments_lexer": "ipython3"},
}
