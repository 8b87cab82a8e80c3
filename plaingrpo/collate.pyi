from collate import *
